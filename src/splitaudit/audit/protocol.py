"""Stage 2: what an audit will do, written down and hashed before any traffic is scored."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from splitaudit.audit.plan import AuditPlan
from splitaudit.audit.sampling import TOKEN_BUDGETS
from splitaudit.channels.evaluation import list_attack_names
from splitaudit.common.run_directory import compute_sha256
from splitaudit.common.wire import ALWAYS_MEASURED, CHANNELS, Channel, Mode, PolicyName
from splitaudit.models.loading import list_model_files
from splitaudit.models.tokenizer_loading import list_tokenizer_files
from splitaudit.scoring.thresholds import ERROR_RATE, Thresholds
from splitaudit.simulation.cache import AuditCache

PROTOCOL_FILE = "protocol.json"
PROTOCOL_VERSION = 2
# Inference sends no gradient, and trains nothing.
_ABSENT_CHANNELS: dict[Mode, tuple[Channel, ...]] = {"training": (), "inference": ("gradient", "joint", "server_state")}


class Protocol(BaseModel):
    version: int = PROTOCOL_VERSION
    release: str
    # The visible channels, which follow from the mode alone, each with its attacks.
    channels: dict[Channel, list[str]]
    policy: PolicyName = "text"
    waivers: dict[Channel, str]
    limits: dict[str, float]
    utility_limit: float
    error_rate: float = ERROR_RATE
    # The default sample's size at each look, in tokens. Empty where the sample is fixed.
    token_budgets: list[int] = []
    seed: int
    options: dict[str, Any]
    # The hash of each input, by its kind and then its name or path.
    inputs: dict[str, dict[str, str]]

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def text(self) -> str:
        return self.model_dump_json(indent=2)

    @property
    def measured_channels(self) -> list[Channel]:
        selected = self.options.get("only") or {*ALWAYS_MEASURED, *self.channels.keys() - self.waivers.keys()}
        return [name for name in self.channels if name in selected]


def declare_protocol(plan: AuditPlan, cache: AuditCache) -> Protocol:
    data, policy = plan.data, plan.policy
    input_names = {"model": plan.model_names}
    for kind, paths in {"data": [data.path], "capture": [data.capture_path, data.truth_path]}.items():
        input_names[kind] = [str(path.resolve()) for path in paths if path and path.exists()]
    attack_names = list_attack_names(plan.threat_model, has_model=plan.knowledge is not None)
    return Protocol(
        release=version("splitaudit"),
        channels={name: attack_names[name] for name in CHANNELS if name not in _ABSENT_CHANNELS[plan.system.mode]},
        policy=policy.name,
        waivers=dict(policy.waivers),
        limits=Thresholds.from_limits(policy.limit, policy.rare_limit).limits | dict(policy.secret_limits),
        utility_limit=policy.utility_limit,
        token_budgets=[] if plan.recorded or data.document_count else list(TOKEN_BUDGETS),
        seed=plan.system.seed,
        options=plan.stored_options,
        inputs={
            kind: {name: cache.get_or_compute("hash", (kind, name), partial(hash_input, kind, name)) for name in names}
            for kind, names in input_names.items()
        },
    )


def hash_input(kind: str, name: str, protocol_version: int = PROTOCOL_VERSION) -> str:
    if kind == "model":
        # Version 1 did not hash the tokenizer.
        paths = list_model_files(name) + (list_tokenizer_files(name) if protocol_version > 1 else [])
        with ThreadPoolExecutor() as executor:
            return hashlib.sha256("".join(executor.map(compute_sha256, paths)).encode()).hexdigest()
    return compute_sha256(Path(name))
