#!/usr/bin/env bash
# Runs run, pin, suppose, settle and gate on a temporary copy of this example. `whip` must be on PATH.
set -euo pipefail

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")"
cp ./*.py ./*.toml ./*.csv "$copy"
cd "$copy"
echo 'program = "app.py"' >whip.toml
unset WHIP_STORE WHIP_APPROVERS

print_heading() { printf '\n# %s\n' "$1"; }

# Prints and runs the command $2, and fails unless it exits with status $1.
run_command() {
    local status=0
    printf '$ %s\n' "$2"
    eval "$2" || status=$?
    if [ "$status" -ne "$1" ]; then
        echo "demo: expected exit status $1, got $status" >&2
        exit 1
    fi
}

print_heading "Run one ticket. It calmly reports a security breach, and the program classifies it as routine."
run_command 0 "whip run app.py --input '{\"id\": \"T-1\", \"customer\": \"C-07\", \"text\": \"There is a login that I do not recognise.\"}'"

print_heading "Pin that run, with the expected result."
run_command 0 "whip pin last at assessed --as login-case --expect '{\"priority\": \"urgent\"}'"

print_heading "The new program uses a ticket's topic instead of its tone."
run_command 1 "diff app.py new.py"

print_heading "Replay the pin up to its mark, and continue under the new program."
run_command 0 "whip suppose login-case --program new.py"

print_heading "One passing pin cannot certify the bar."
run_command 3 "whip settle priority_correct --program new.py"

print_heading "So pin 120 labelled tickets."
run_command 0 "whip pin at assessed --from tickets.csv --expect-column priority --as ticket | tail -n 3"

print_heading "The old program misses the bar and the new one meets it. Each verdict samples only the pins that it needs."
run_command 1 "whip settle priority_correct"
run_command 0 "whip settle priority_correct --program new.py"

print_heading "Only the live run sent a reply."
run_command 0 "cat outbox.jsonl"

print_heading "In CI: both versions on every pin, and the change must be proven better."
run_command 0 "whip gate --program new.py --baseline app.py --require priority_correct:better"
