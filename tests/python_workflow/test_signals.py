"""Signals that arrive while a Python run is being driven."""


def test_process_exits_when_run_ends_while_its_thread_waits(workspace, write_app):
    write_app("""
        @whip.workflow
        async def race() -> str:
            waiting = asyncio.create_task(asyncio.to_thread(whip.wait_for_signal, "never"))
            await whip.sleep(0.05)
            return str(waiting.done())
    """)

    assert workspace.cli.run_subprocess("run", "app.py", "--json", timeout=30).assert_ok().json["result"] == "False"


def test_signal_during_call_continues_execution(workspace, write_app):
    write_app("""
        STARTS = []

        @whip.tool
        def announce(number: int, ctx: whip.Context) -> None:
            with whip.Project(os.path.dirname(__file__)) as project:
                project.signal(ctx.run_id, "reply", {"number": number})

        @whip.workflow
        def converse() -> dict:
            STARTS.append(None)
            replies = []
            for number in range(5):
                announce(number)
                replies.append(whip.wait_for_signal("reply")["number"])
            return {"replies": replies, "start_count": len(STARTS)}
    """)

    run = workspace.project.run("app.py")

    assert run.result == {"replies": [0, 1, 2, 3, 4], "start_count": 1}
    workspace.project.pin(run.id, name="case")
    assert workspace.project.suppose("case").cases[0].result["replies"] == [0, 1, 2, 3, 4]
    workspace.cli("verify").assert_ok()
