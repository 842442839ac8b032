"""The frozen objects that validated options become. Code below `audit/` takes the one that it needs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

from splitaudit.common.wire import Channel, Mode, PolicyName
from splitaudit.config.options import AuditOptions, GenerateOptions, RemoteOptions, RunOptions, Runtime
from splitaudit.config.registry import describe_defense


@dataclass(frozen=True)
class RemoteServers:
    addresses: tuple[str, ...]
    keys_directory: Path
    timeout: float


@dataclass(frozen=True)
class SystemConfig:
    """A split system: its model, its defenses, and how it trains or generates."""

    # Both are empty for a capture that names no model.
    model: str
    cut: str
    mode: Mode
    device: str
    dtype: str
    # Each is a spec or a defense object.
    defenses: tuple[Any, ...]
    replica_count: int
    runtime: Runtime = "torch"
    # None if the servers run in this process.
    remote: RemoteServers | None = None
    # The tokens generated for each prompt. 0 in training.
    answer_tokens: int = 0
    # None if the steps grow with the sample.
    step_count: int | None = 0
    batch_size: int = 1
    tune: Literal["all", "server", "lora"] = "server"
    learning_rate: float = 5e-5
    lora_rank: int = 8
    dropout: bool = True
    seed: int = 0
    # These two decide only which defenses are accepted.
    preset: str | None = field(default=None, compare=False)
    is_tune_given: bool = field(default=False, compare=False)

    @classmethod
    def from_options(cls, options: RunOptions | GenerateOptions) -> Self:
        values: dict[str, Any] = {"mode": "training"}
        if isinstance(options, GenerateOptions) or (isinstance(options, AuditOptions) and options.mode == "inference"):
            values = {"mode": "inference", "answer_tokens": options.answer_tokens}
        if isinstance(options, RunOptions):
            values |= options.model_dump(include={"tune", "learning_rate", "lora_rank", "dropout", "seed", "preset"})
            values |= {"batch_size": options.batch, "is_tune_given": "tune" in options.model_fields_set}
            values["step_count"] = options.steps if values["mode"] == "training" else 0
        if isinstance(options, AuditOptions):
            values["runtime"] = options.runtime
        if isinstance(options, RemoteOptions) and options.keys:
            values["remote"] = RemoteServers(tuple(options.server), options.keys, options.timeout)
        return cls(
            model=options.model or "",
            cut=options.cut or "",
            device=options.device,
            dtype=options.dtype,
            defenses=tuple(options.defense),
            replica_count=options.replicas,
            **values,
        )

    @property
    def defense_specs(self) -> list[str]:
        return [describe_defense(defense) for defense in self.defenses]

    @property
    def trains_client(self) -> bool:
        """Whether it may change the loaded weights. A server trains a copy of its blocks, and LoRA adds its own."""
        return self.mode == "training" and self.tune == "all"

    @property
    def cache_key(self) -> Hashable:
        """Equal for systems that behave alike on the same documents."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        return tuple((values | {"defenses": tuple(self.defense_specs)}).values())


@dataclass(frozen=True)
class DataConfig:
    """The documents: a data file and how it is sampled, or a capture."""

    path: Path | None
    column: str | None
    length: int | None
    short: Literal["keep", "skip", "pack"]
    # None if the sample grows.
    document_count: int | None
    # By name, a regular expression or `@COLUMN`.
    secrets: Mapping[str, str] = field(default_factory=dict)
    property_column: str | None = None
    capture_path: Path | None = None
    truth_path: Path | None = None

    @classmethod
    def from_options(cls, options: RunOptions) -> Self:
        values = options.data, options.column, options.length, options.short, options.documents
        if not isinstance(options, AuditOptions):
            return cls(*values)
        return cls(*values, MappingProxyType(options.secret), options.property, options.capture, options.truth)

    @property
    def source(self) -> tuple[Path, str | None, frozenset[str]]:
        """The arguments of `read_texts`."""
        assert self.path
        secret_columns = [spec[1:] for spec in self.secrets.values() if spec.startswith("@")]
        return self.path, self.column, frozenset(filter(None, [*secret_columns, self.property_column]))


@dataclass(frozen=True)
class ThreatModel:
    """What the attacker holds and tries."""

    attack_specs: tuple[str, ...]
    # None for the public weights, and `TRAINED` for those of the system under audit.
    attacker_model: str | None
    probes: Literal["auto", "quick", "all", "published"]
    calibration: Literal["short", "published"]
    # `--only`. If it is not empty, the audit is partial and cannot pass.
    selected_channels: tuple[Channel, ...]

    @classmethod
    def from_options(cls, options: AuditOptions) -> Self:
        attack_specs = tuple(options.attack)
        return cls(attack_specs, options.attacker_model, options.probes, options.calibration, tuple(options.only))


@dataclass(frozen=True)
class Policy:
    """What a pass requires. `limit` and `rare_limit` are in points, and `utility_limit` is in nats."""

    name: PolicyName
    limit: float
    rare_limit: float
    utility_limit: float
    # For every declared secret, in points.
    secret_limits: Mapping[str, float]
    # By channel, the reason.
    waivers: Mapping[Channel, str]
    # The number of seeds that share the error rate.
    seed_count: int

    @classmethod
    def from_options(cls, options: AuditOptions) -> Self:
        secret_limits = MappingProxyType(dict.fromkeys(options.secret, options.limit) | options.secret_limit)
        limits = options.limit, options.rare_limit, options.utility_limit, secret_limits
        return cls(options.policy, *limits, MappingProxyType(options.waive), options.seeds)
