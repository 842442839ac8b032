"""Print the summary of an audit in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from splitaudit.common.progress import escape_control_characters
from splitaudit.report import tables
from splitaudit.report.overview import TERMS, list_overview_sections
from splitaudit.report.status import list_channel_statuses
from splitaudit.report.tables import TableData
from splitaudit.results.schema import Example, Report

_VERDICT_COLORS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
# A recovery map is one line for a document, with one character for each token.
RECOVERY_MAP_COUNT = 3
RECOVERY_MAP_WIDTH = 64
MAX_UNWRAPPED_WIDTH = 48


def print_report(report: Report, console: Console) -> None:
    print_verdict(report, console)
    for title, sentences in list_overview_sections(report).items():
        console.print(Text(title, "bold"))
        bullet_list = Table.grid(padding=(0, 1))
        for sentence in sentences:
            bullet_list.add_row("-", make_escaped_text(sentence))
        console.print(bullet_list)
    if report.advice:
        console.print(Text("What to do next", "bold"))
    for advice in report.advice:
        console.print(make_escaped_text(f"- {advice.text}"))
        # A command stays on one line, so that it can be copied.
        console.print(make_escaped_text(f"  {advice.command}", "cyan"), soft_wrap=True)
    console.print()
    console.rule("Statistics", style="dim")
    console.print(make_escaped_text(tables.describe_setup(report), "dim"))
    status_rows = [[status.name, status.label, status.description] for status in list_channel_statuses(report)]
    tables_by_terms = {
        "channels": [TableData("The nine channels", ["", "", "the strongest reading"], status_rows)],
        "recovery": tables.build_recovery_tables(report),
        # The status row of each channel already has its strongest AUC.
        "gates": tables.build_detail_tables(report, include_distinguishers=False),
        "price": [*filter(None, [tables.build_utility_table(report)])],
    }
    for key, group in tables_by_terms.items():
        for table in group:
            print_table(table, console)
        if group:
            console.print(Text(TERMS[key], "dim"))
    print_examples(report.examples, console)
    console.print()
    _print_findings(report, console)
    console.print()
    notes = filter(None, [tables.describe_controls(report), *report.notes])
    console.print(make_escaped_text(" ".join(notes), "dim"))


def print_verdict(report: Report, console: Console) -> None:
    verdict = (report.verdict.upper(), f"bold {_VERDICT_COLORS[report.verdict]}")
    console.print(Text.assemble(verdict, ": ", escape_control_characters(report.summary)))


def print_table(table: TableData, console: Console) -> None:
    if table.terminal_headings:
        indices = [*map(table.header.index, table.terminal_headings)]
        rows = [[row[index] for index in indices] for row in table.rows]
        table = TableData(table.title, [*table.terminal_headings], rows)
    console.print()
    console.print(make_escaped_text(table.title, "bold"))
    console.print(_build_rich_table(table), crop=False)


def make_escaped_text(text: str, style: str = "") -> Text:
    """Return text in which neither control characters nor rich markup are interpreted."""
    return Text(escape_control_characters(text), style)


def _build_rich_table(table: TableData, show_lines: bool = False) -> Table:
    border = box.HORIZONTALS if show_lines else box.SIMPLE_HEAD
    rich_table = Table(box=border, show_edge=False, pad_edge=False, show_lines=show_lines)
    for column_index, heading in enumerate(table.header):
        # A `key=value` setting that wraps inside a number would appear to have a different value.
        setting_widths = [len(word) for row in table.rows for word in row[column_index].split() if "=" in word]
        min_width = min(max(setting_widths), MAX_UNWRAPPED_WIDTH) if setting_widths else None
        rich_table.add_column(make_escaped_text(heading), overflow="fold", min_width=min_width)
    for row in table.rows:
        rich_table.add_row(*map(make_escaped_text, row))
    return rich_table


def _print_findings(report: Report, console: Console) -> None:
    for remedy, findings in tables.group_findings_by_remedy(report).items():
        bullet_list = Table.grid(padding=(0, 1))
        for finding in findings:
            bullet_list.add_row("-", make_escaped_text(finding.message))
        bullet_list.add_row(">", make_escaped_text(remedy, "italic"))
        console.print(bullet_list)


def print_examples(examples: list[Example], console: Console) -> None:
    """Print the examples' text if the report contains it, and otherwise their recovery maps."""
    if not examples:
        return
    console.print()
    if examples[0].original is not None:
        rows = [[example.original or "", example.read or ""] for example in examples]
        table = TableData("", ["The original", "What the server read"], rows)
        console.print(_build_rich_table(table, show_lines=True))
    elif any(examples[0].recovered):
        console.print(Text("The most exposed documents (# is a token read; --show-text shows the text)", "bold"))
        for example in examples[:RECOVERY_MAP_COUNT]:
            recovered_mask = example.recovered[:RECOVERY_MAP_WIDTH]
            console.print(Text("".join("#" if is_recovered else "." for is_recovered in recovered_mask)))
