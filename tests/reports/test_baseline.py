def test_report_compares_two_stored_versions(sample_workspace):
    project = sample_workspace.project
    project.suppose(all=True, program="new.whip")
    project.suppose(["parcel", "refund-00", "hello-0"], program="main.whip")

    report = sample_workspace.cli("report", "--program", "main.whip", "--baseline", "new.whip", "--json").assert_ok()
    reverse = project.report("new.whip", baseline="main.whip")

    changes = {case["case"]: case["change"] for case in report.json["cases"]}
    assert changes == {"refund-00": "regressed", "parcel": "improved", "hello-0": "unchanged"}
    assert reverse.notes == [
        "the baseline has not been tried on 12 pins: `whip suppose --all --program main.whip` does that"
    ]
