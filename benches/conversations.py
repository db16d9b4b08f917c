"""Measures the cost of a signal as a conversation gets longer, and as one worker serves more conversations."""

import asyncio
import resource
import shutil
import sys
import time
from statistics import median

import whip
from benches.common import ROOT, create_temp_directory, print_table, run_process

PROGRAMS = ("chat.whip", "chat.py")
MESSAGE_COUNTS = (100, 1000)
CHAT_COUNTS = (30, 40, 1000)
CHAT_LENGTH = 60
SAMPLE_COUNT = 20


def build_input(program):
    return {"opening": {"user": "a"}} if program.endswith(".whip") else {"user": "a"}


def build_message(index):
    return {"text": f"Message {index} asks where the parcel is."}


def measure_length(project, program):
    """Return the CPU milliseconds of `signal` then `resume` at each of `MESSAGE_COUNTS`."""
    run, times = project.run(program, build_input(program)).id, []
    for index in range(max(MESSAGE_COUNTS)):
        start_time = time.process_time()
        project.signal(run, "message", build_message(index))
        project.resume(run)
        times.append(time.process_time() - start_time)
    return [median(times[count - SAMPLE_COUNT : count]) * 1000 for count in MESSAGE_COUNTS]


async def measure_worker(project, program, chat_count):
    """Return the CPU milliseconds per signal with `chat_count` chats of `CHAT_LENGTH` messages, and the peak MB."""
    runs = [run.id for run in await project.arun_many(program, [build_input(program)] * chat_count)]

    async def send_round(indexes):
        for run in runs:
            for index in indexes:
                await project.asignal(run, "message", build_message(index))
        await project.awork(until_idle=True)

    await send_round(range(CHAT_LENGTH))
    start_time, round_count = time.process_time(), max(300 // chat_count, 1)
    for index in range(round_count):
        await send_round([CHAT_LENGTH + index])
    seconds = (time.process_time() - start_time) / round_count / chat_count
    return [seconds * 1000, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def take_measurement(program, chat_count):
    with whip.Project(".") as project:
        if chat_count:
            print(*asyncio.run(measure_worker(project, program, chat_count)))
        else:
            print(*measure_length(project, program))


def run_measurement(program, chat_count=0):
    with create_temp_directory() as directory:
        shutil.copytree(ROOT / "benches/project", directory, dirs_exist_ok=True)
        command = [sys.executable, "-m", "benches.conversations", program, chat_count]
        return [float(number) for number in run_process(command, directory).out.split()]


def main():
    header = ("`signal` then `resume`, CPU ms", *(f"Message {count:,}" for count in MESSAGE_COUNTS))
    print_table(header, [(f"`{program}`", *run_measurement(program)) for program in PROGRAMS])
    rows = [(f"`{name}`", f"{count:,}", *run_measurement(name, count)) for name in PROGRAMS for count in CHAT_COUNTS]
    print_table(("One worker", "Chats", "CPU ms a signal", "MB"), rows)


if __name__ == "__main__":
    take_measurement(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
