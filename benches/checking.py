"""Times the compiler on programs of 5,000 and 50,000 lines: `python -m benches.checking`."""

import time

from whip.language.compiler import compile_program

STAGE = '''
class StepN {
  id string
  text string
  priority "urgent" | "routine"
  score float?
}
coerce judgeN(text string) -> StepN """
  Weigh {{ text }}
  {{ ctx.output_format }}
  """
rule stepN
  when StepN as s where s.id != "" and count(StepN where priority == "urgent") < 3
=> {
  coerce judgeN(s.text) as v timeout 30s
  after v succeeds as r {
    case r.priority {
      "urgent" => { done s -> record StepM from s { text "{{ r.text }}!"  score 1 } }
      _ => { complete result { text r.text } }
    }
  }
  after v fails as f { complete result { text f.reason } }
  after v times out { complete result { text "late" } }
}
'''


def build_program(lines: int) -> str:
    count = lines // STAGE.count("\n") + 1
    stages = "".join(STAGE.replace("N", str(number)).replace("M", str(number + 1)) for number in range(count))
    return f"workflow Long(s: Step0) -> {{ text string }} {stages} class Step{count} {{ text string  score float }}"


def time_compilation(text: str) -> float:
    start_time = time.process_time()
    compile_program("long.whip", text, read=lambda path: "")
    return time.process_time() - start_time


if __name__ == "__main__":
    for lines in (5_000, 50_000):
        text = build_program(lines)
        print(f"{lines:>6,} lines: {min(time_compilation(text) for _ in range(5)):.3f} s of CPU time, best of 5")
