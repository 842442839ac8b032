"""The public functions. Each has the name and the options of its command.

Each validates its options before it imports anything else, as torch takes seconds to load.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from splitaudit.common.errors import InputError
from splitaudit.common.wire import Mode
from splitaudit.config.options import (
    CATALOG,
    AuditOptions,
    ConvertOptions,
    DemoOptions,
    GenerateOptions,
    KeysOptions,
    RecordOptions,
    RecoverOptions,
    ReproduceOptions,
    ServeOptions,
    SweepOptions,
    TrainOptions,
    VerifyOptions,
)
from splitaudit.config.signatures import declare_options

if TYPE_CHECKING:
    from splitaudit.attacks.recovery import Recovered
    from splitaudit.audit.plan import AuditPlan
    from splitaudit.audit.verification import VerificationResult
    from splitaudit.report.demo import DemoResult
    from splitaudit.results.schema import Report
    from splitaudit.runtime.hooks import LiveRecorder
    from splitaudit.runtime.jobs import TrainingResult
    from splitaudit.simulation.cache import AuditCache
    from splitaudit.sweeps.results import Sweep

ResumableOptions = TypeVar("ResumableOptions", AuditOptions, TrainOptions)


@declare_options(AuditOptions)
def audit(config: str | Path | None = None, **options: Any) -> Report:
    """Audit a model on your text, or a capture. With `out`, write the reports and keep the traffic there.

    `config` is a TOML file of options. An option that is given here replaces the file's.
    """
    validated = AuditOptions.parse(options, config)
    from splitaudit.audit.directory import SAMPLE_OPTIONS

    return _run_audit(_restore_stored_options(validated, "audit", () if validated.capture else SAMPLE_OPTIONS))


def _run_audit(options: AuditOptions, shared_cache: AuditCache | None = None) -> Report:
    """`shared_cache` holds the results of earlier audits, and has a scratch directory."""
    from splitaudit.audit.directory import claim_audit_directory
    from splitaudit.audit.plan import plan_audit
    from splitaudit.common.scratch import create_scratch_directory
    from splitaudit.report.junit import check_junit_path, write_junit
    from splitaudit.report.page import Result
    from splitaudit.simulation.cache import AuditCache

    if options.junit:
        check_junit_path(options.junit)
    cache = shared_cache or AuditCache()
    plan = plan_audit(options, cache)
    with (
        claim_audit_directory(options, options.out) if options.out else nullcontext(),
        create_scratch_directory(options.out) as scratch_directory,
    ):
        if not shared_cache:
            cache.scratch_directory = scratch_directory
        report = _write_audit(options, plan, cache, options.out or scratch_directory / "run")
    if options.junit:
        write_junit(report, options.junit)
    return Result.model_construct(**dict(report))


def _write_audit(options: AuditOptions, plan: AuditPlan, cache: AuditCache, output_directory: Path) -> Report:
    """Run the audit of each seed, then write and seal the reports."""
    from splitaudit.audit.directory import claim_audit_directory, write_seal
    from splitaudit.audit.plan import plan_audit
    from splitaudit.audit.pooling import pool_reports
    from splitaudit.audit.runner import run_audit
    from splitaudit.report.page import write_reports

    def publish_report(report: Report, directory: Path) -> Report:
        write_reports(report, directory)
        write_seal(directory)
        return report

    if options.seeds == 1:
        return publish_report(run_audit(plan, cache, output_directory, bool(options.out)), output_directory)
    reports = {}
    for seed in range(options.seed, options.seed + options.seeds):
        seed_options = options.replace_values(seed=seed)
        directory = output_directory / f"seed-{seed}"
        with claim_audit_directory(seed_options, directory):
            report = run_audit(plan_audit(seed_options, cache), cache, directory, bool(options.out))
            reports[seed] = publish_report(report, directory)
    return publish_report(pool_reports(reports), output_directory)


def _restore_stored_options(options: ResumableOptions, command: str, names: Sequence[str]) -> ResumableOptions:
    """Give each option in `names` that the user left out the value that the run.json in `options.out` holds."""
    from splitaudit.common.run_directory import read_run_record

    stored = read_run_record(options.out, command) if options.out else {}
    missing = [name for name in names if name not in options.model_fields_set]
    return options.replace_values(**{name: stored[name] for name in missing if isinstance(stored.get(name), int)})


@declare_options(DemoOptions)
def demo(**options: Any) -> DemoResult:
    """Audit made-up support chats with no defense, with noise and with pseudonyms. The result is the first report."""
    validated = DemoOptions.parse(options)
    from splitaudit.common.scratch import create_scratch_directory
    from splitaudit.report.demo import run_demo
    from splitaudit.simulation.cache import AuditCache

    with create_scratch_directory(None) as scratch_directory:
        cache = AuditCache(scratch_directory, is_resumable=False)
        return run_demo(lambda stage_options: _run_audit(AuditOptions.parse(stage_options), cache), validated)


def record(
    path: str | Path,
    *,
    model: str | Path | None = None,
    cut: int | str | None = None,
    mode: Mode = "training",
    defenses: Sequence[Any] = (),
) -> LiveRecorder:
    """Start a capture, to `add` steps to or to `attach` to a model.

    Args:
        path: A new or empty directory.
        model: The public weights that the attacker starts from.
        cut: The server's blocks: 6 is 6 to the last, and "6:10" is 6, 7, 8 and 9.
        mode: Whether gradients cross the cut too.
        defenses: Specs or objects that tell the attacker what is in use. The recorder applies none of them.

    Raises:
        InputError: `path` is not empty, or an argument is invalid.
    """
    declared = RecordOptions.parse({"model": model, "cut": cut, "mode": mode, "defense": defenses}).model_dump()
    from splitaudit.capture.format import Manifest
    from splitaudit.defenses.spec import build_stage, is_installed
    from splitaudit.runtime.hooks import LiveRecorder

    for spec in filter(is_installed, declared["defense"]):
        build_stage(spec)
    return LiveRecorder(Path(path), Manifest(defenses=declared.pop("defense"), **declared))


@declare_options(ConvertOptions)
def convert(path: str | Path, **options: Any) -> int:
    """Write another runtime's exported tensors as a capture, and return its number of sequences."""
    validated = ConvertOptions.parse(options | {"path": path})
    from splitaudit.importers.conversion import convert_export

    return convert_export(validated)


@declare_options(RecoverOptions)
def recover(capture: str | Path | None = None, **options: Any) -> list[Recovered]:
    """Read the text from a capture's view, with one result for each sequence, or from the traffic of `prompt`."""
    validated = RecoverOptions.parse(options | {"capture": capture})
    if validated.prompt:
        from splitaudit.audit.prompt_recovery import recover_prompt

        return [recover_prompt(validated)]
    from splitaudit.attacks import recovery

    return recovery.recover(validated)


@declare_options(VerifyOptions)
def verify(folder: str | Path) -> VerificationResult:
    """Check an audit's hashes, and derive its verdict again from the stored predictions."""
    validated = VerifyOptions.parse({"folder": folder})
    from splitaudit.audit.verification import verify_run_directory

    return verify_run_directory(validated.folder)


@declare_options(SweepOptions)
def sweep(study: str | Path, **options: Any) -> Sweep:
    """Audit each cell of a study file, and recommend a configuration. It logs to the logger `splitaudit.sweep`."""
    validated = SweepOptions.parse(options | {"study": study})
    from splitaudit.sweeps.design import read_study

    design = read_study(validated.study)
    if not (output_directory := validated.out or design.out):
        raise InputError("Give --out, the directory that the sweep writes to and resumes in.")
    from splitaudit.sweeps.sweep import Sweeper

    return Sweeper(design, output_directory, validated.ray).run()


@declare_options(ReproduceOptions)
def reproduce(name: str, **options: Any) -> Sweep:
    """Run a published study as a sweep, and compare its figures with ours. `catalog` ranks the defenses."""
    validated = ReproduceOptions.parse(options | {"name": name})
    if validated.name == CATALOG:
        from splitaudit.sweeps.catalog import CatalogSweeper

        return CatalogSweeper(validated).run()
    from splitaudit.sweeps.design import PUBLISHED_STUDY_DIRECTORY, read_study
    from splitaudit.sweeps.sweep import Sweeper

    design = read_study(PUBLISHED_STUDY_DIRECTORY / f"{validated.name}.toml", validated.scale, data=validated.data)
    return Sweeper(design, validated.out, validated.ray).run()


@declare_options(KeysOptions)
def keys(folder: str | Path, **options: Any) -> None:
    """Write the TLS keys and certificates `folder/client` and `folder/server`."""
    validated = KeysOptions.parse(options | {"folder": folder})
    from splitaudit.runtime.keys import write_keys

    write_keys(validated.folder, validated.host)


@declare_options(ServeOptions)
def serve(config: str | Path | None = None, **options: Any) -> None:
    """Serve a model's middle blocks until interrupted. It logs to the logger `splitaudit.serve`."""
    validated = ServeOptions.parse(options, config)
    from splitaudit.runtime.deployment import build_server
    from splitaudit.runtime.transport import Listener

    Listener(build_server(validated), validated).serve_forever()


@declare_options(TrainOptions)
def train(config: str | Path | None = None, **options: Any) -> TrainingResult:
    """Fine-tune a split model, against `server` or in this process."""
    validated = _restore_stored_options(TrainOptions.parse(options, config), "train", ("length",))
    from splitaudit.runtime import jobs

    return jobs.train(validated)


@declare_options(GenerateOptions)
def generate(config: str | Path | None = None, **options: Any) -> list[str]:
    """Continue each prompt with a split model, against `server` or in this process."""
    validated = GenerateOptions.parse(options, config)
    from splitaudit.runtime import jobs

    return jobs.generate(validated)
