from latentmark.evaluation.report import format_table


def test_format_table_escapes_cells():
    assert format_table(["a"], [["x|<b>\ny"]]).splitlines()[2] == r"| x\|&lt;b> y |"


def test_format_table_pads_short_rows():
    assert format_table(["a", "b"], [["x"]]).splitlines()[2] == "| x |   |"
