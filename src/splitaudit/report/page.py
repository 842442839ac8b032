"""Write report.json and report.html. A notebook displays the same page."""

from pathlib import Path

from splitaudit.common.files import write_file
from splitaudit.report import tables
from splitaudit.report.calibration_plots import render_calibration_plots
from splitaudit.report.overview import TERMS, list_overview_sections
from splitaudit.report.status import CHANNEL_OBSERVATIONS, list_channel_statuses, list_message_statuses
from splitaudit.report.templates import render_template, wrap_in_iframe
from splitaudit.results.schema import Report


class Result(Report):
    """A report with a short `repr` and an HTML representation for notebooks."""

    def __repr__(self) -> str:
        return f"<splitaudit {self.verdict}: {self.summary}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return wrap_in_iframe(render_report(self))


def write_reports(report: Report, output_directory: Path) -> None:
    """Write report.html and report.json. If they contain document text, only the owner can read them."""
    contains_text = any(example.original is not None for example in report.examples)
    files = {"report.html": render_report(report), "report.json": report.model_dump_json(indent=2)}
    for name, content in files.items():
        write_file(output_directory / name, content, 0o600 if contains_text else 0o644)


def render_report(report: Report) -> str:
    return render_template(
        "report.html.j2",
        report=report,
        setup_description=tables.describe_setup(report),
        message_statuses=list_message_statuses(report),
        channel_statuses=list_channel_statuses(report),
        channel_observations=CHANNEL_OBSERVATIONS,
        reconstruction_groups=tables.group_reconstructions(report),
        get_metric_label=tables.get_metric_label,
        detail_tables=tables.build_detail_tables(report, include_distinguishers=True),
        utility_table=tables.build_utility_table(report),
        controls_description=tables.describe_controls(report),
        findings_by_remedy=tables.group_findings_by_remedy(report),
        calibration_plots=list(render_calibration_plots(report)),
        overview_sections=list_overview_sections(report),
        terms=TERMS,
    )
