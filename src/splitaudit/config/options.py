"""The options of every command, once: for Python, for the command line and for TOML. No torch here."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    field_validator,
    model_validator,
)

from splitaudit.common.errors import InputError, format_validation_errors, make_unknown_name_error
from splitaudit.common.wire import CHANNELS, Channel, Cut, Mode, PolicyName
from splitaudit.config.presets import PRESETS
from splitaudit.config.registry import PluginKind, check_spec, describe_defense
from splitaudit.config.toml import normalize_option_names, read_toml

TRAINED = "trained"

Runtime = Literal["torch", "llama.cpp"]


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _split_numbers(value: Any) -> list[str]:
    return [number for item in _to_list(value) for number in re.split(r"[,/\s]+", str(item)) if number]


def _parse_pairs(given: Any) -> dict[str, str]:
    """From a table, or from KEY=VALUE strings."""
    pairs = given.items() if isinstance(given, dict) else (str(pair).partition("=")[::2] for pair in _to_list(given))
    return {str(key).strip(): str(value).strip() for key, value in pairs}


def _parse_channels(value: Any) -> list[str]:
    names = [name.strip().lower() for item in _to_list(value) for name in str(item).split(",")]
    for name in names:
        if name not in CHANNELS:
            raise make_unknown_name_error("channel", name, CHANNELS)
    return names


ModelName = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
CutText = Annotated[str, BeforeValidator(lambda value: str(Cut.parse(value)))]
Names = Annotated[list[str], BeforeValidator(_to_list)]
Defenses = Annotated[
    list[Any], BeforeValidator(_to_list), PlainSerializer(lambda specs: [*map(describe_defense, specs)])
]

_MODEL = "A Hugging Face causal model, by name or directory, or a GGUF file."
_CUT = "The server's blocks: 6 is 6 to the last, 6:10 is 6, 7, 8 and 9."
_DATA = "Text (a document a line), JSON Lines, CSV, TSV, Parquet, a directory, or hub:NAME[:CONFIG][:SPLIT]."
_METRICS = (
    "tokens",
    "rare_tokens",
    "other_tokens",
    "documents",
    "names",
    "numbers",
    "identifiers",
    "auc",
    "document_auc",
    "cross_entropy",
)
_ATTACK = "standard, ridge-beam, sipit, bisr or FILE.py:Class, with any settings as name:key=value,..."
_RAY = "Run the cells on Ray: local, or a cluster's HOST:PORT. Its nodes see the text."
WIKITEXT = "hub:Salesforce/wikitext:wikitext-2-raw-v1:test"
REPRODUCTIONS = ("recovery", "gradient-controls", "defenses", "placement", "decoys", "calibration", "shape")
CATALOG = "catalog"
_ATTACKER_MODEL = "Weights that the attacker is assumed to hold, in place of the public ones."


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    @classmethod
    def parse(cls, given: dict[str, Any], config: str | Path | None = None) -> Self:
        """Validate the options of the TOML file `config`, overridden by those in `given` that are not None.

        Raises:
            InputError: With one line for each problem.
        """
        values = read_toml(Path(config)) if config else {}
        values |= normalize_option_names({key: value for key, value in given.items() if value is not None})
        if "grid" in values:
            raise InputError(f"{config or 'This'} has a [grid], so it is a study. Run it with `splitaudit sweep`.")
        if "defense" in values:
            values["defense"] = [spec for spec in _to_list(values["defense"]) if str(spec).strip().lower() != "none"]
        if "preset" in cls.model_fields and (preset := PRESETS.get(str(values.get("preset")))):
            values = preset.apply_to(values | {"defense": _to_list(values.get("defense", []))})
        error_messages = [
            str(make_unknown_name_error("option", key, cls.model_fields))
            for key in values
            if key not in cls.model_fields
        ]
        for key, field in cls.model_fields.items():
            if get_origin(field.annotation) is Literal and isinstance(values.get(key), str):
                values[key] = values[key].strip().lower()
        # A capture may declare a defense that is not installed.
        error_messages += [] if cls is RecordOptions else _check_plugin_specs(values)
        try:
            options = cls(**{key: value for key, value in values.items() if key in cls.model_fields})
        except ValidationError as error:
            error_messages += [
                re.sub(r"^\w+(?=:)", lambda key: _format_flag(key[0]), line) for line in format_validation_errors(error)
            ]
        if error_messages:
            raise InputError(*error_messages)
        return options

    def replace_values(self, **values: Any) -> Self:
        """Return a validated copy in which `values` are given too."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | values)


class DeviceOptions(Options):
    device: str = Field("auto", description="auto, cpu, cuda, cuda:1 and so on.")


class SplitOptions(DeviceOptions):
    model: ModelName = Field(description=_MODEL)
    cut: CutText = Field(description=_CUT)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="Precision. auto is float32, but bfloat16 in audits of GPU inference or of a frozen model.",
    )


class ClientOptions(SplitOptions):
    defense: Defenses = Field([], description="name:key=value,... or FILE.py:Class. Several stack in order.")
    replicas: int = Field(1, ge=1, le=9, description="Take the median of this many servers in this process.")

    @field_validator("replicas")
    @classmethod
    def _check_replica_count(cls, count: int) -> int:
        if count % 2 == 0:
            raise ValueError("a median needs an odd number, such as 3")
        return count


class RemoteOptions(ClientOptions):
    server: Names = Field([], description="HOST:PORT of `splitaudit serve`. Give three for a median.")
    keys: Path | None = Field(None, description="The client's directory from `splitaudit keys`.")
    timeout: float = Field(300, gt=0, le=86400, description="Seconds to wait for each answer.")

    @model_validator(mode="after")
    def _check_servers(self) -> Self:
        if bool(self.server) != bool(self.keys):
            raise ValueError("give --server and --keys together, or neither to run in one process")
        if self.server and (len(self.server) % 2 == 0 or len(set(self.server)) < len(self.server)):
            raise ValueError("a median needs an odd number of different servers, such as 3")
        if self.server and self.replicas not in (1, len(self.server)):
            raise ValueError(f"--replicas {self.replicas} needs as many --server options, or none")
        return self


class RunOptions(ClientOptions):
    data: Path = Field(description=_DATA)
    column: str | None = Field(None, description="The column that holds the text, where it is not obvious.")
    length: int | None = Field(
        None, ge=2, le=2**16, description="Truncate each document to this many tokens. By default it is used whole."
    )
    short: Literal["keep", "skip", "pack"] = Field(
        "keep", description="Keep or skip documents below --length, or pack all the text into blocks of that length."
    )
    documents: int = Field(256, ge=1, le=10**7, description="Documents held out from training.")
    steps: int = Field(128, ge=0, le=10**8, description="Training steps.")
    batch: int = Field(1, ge=1, le=2**12, description="Documents in each training step.")
    tune: Literal["all", "server", "lora"] = Field(
        "all",
        description="Train all weights, the server's blocks, or LoRA adapters (the default if all cannot fit).",
    )
    learning_rate: float = Field(5e-5, gt=0, le=1, description="AdamW's learning rate.")
    lora_rank: int = Field(8, ge=1, le=1024, description="The adapters' rank, with --tune lora.")
    dropout: bool = Field(True, description="Train with the model's dropout.")
    seed: int = Field(0, description="Decides the documents' order and the client's dropout.")
    preset: str | None = Field(None, description=f"A named system: {', '.join(PRESETS)}.")

    @field_validator("preset")
    @classmethod
    def _check_preset(cls, name: str) -> str:
        if name not in PRESETS:
            raise make_unknown_name_error("preset", name, PRESETS)
        return name


class TrainOptions(RemoteOptions, RunOptions):
    checkpoint_every: int = Field(100, ge=1, description="Steps between checkpoints.")
    out: Path = Field(description="The run directory. The same command resumes in it.")


class GenerateOptions(RemoteOptions):
    prompt: Names = Field(min_length=1, description="Text to continue. Several run as one batch.")
    answer_tokens: int = Field(32, ge=1, le=2**16, description="The most tokens in each answer.")
    out: Path | None = Field(None, description="Where to keep the truth, if the server records.")


class AuditOptions(RunOptions):
    model: ModelName | None = Field(None, description=_MODEL)  # type: ignore[assignment]
    cut: CutText | None = Field(None, description=_CUT)  # type: ignore[assignment]
    data: Path | None = Field(None, description=_DATA)  # type: ignore[assignment]
    documents: int | None = Field(  # type: ignore[assignment]
        None,
        ge=1,
        le=10**7,
        description="Held-out documents. By default the sample grows while the verdict is undecided.",
    )
    steps: int | None = Field(  # type: ignore[assignment]
        None,
        ge=0,
        le=10**8,
        description="Training steps. By default they grow with the sample, or are 128 with --documents.",
    )
    mode: Mode = Field("training", description="Audit split training, or split inference.")
    runtime: Runtime = Field("torch", description="What runs the model. llama.cpp needs a GGUF file, and only infers.")
    ngl: int | None = Field(None, ge=-1, description="llama.cpp's -ngl, in place of --cut. It implies inference.")
    tensor_split: Annotated[list[Annotated[float, Field(ge=0, le=1e30)]], BeforeValidator(_split_numbers)] = Field(
        [], description="llama.cpp's --tensor-split, such as 3,1. The report says what each worker receives."
    )
    answer_tokens: int = Field(
        16, ge=0, le=2**16, description="Tokens generated for each inference prompt that has no answer."
    )
    capture: Path | None = Field(None, description="Audit recorded traffic, in place of running a model.")
    truth: Path | None = Field(None, description="The client's run directory, for a capture that `serve` made.")
    attack: Names = Field(["standard"], min_length=1, description=_ATTACK)
    attacker_model: ModelName | None = Field(None, description=f"{_ATTACKER_MODEL} `{TRAINED}` is the victim's own.")
    only: Annotated[list[Channel], BeforeValidator(_parse_channels)] = Field(
        [], description="A quick look at these channels, on held-out traffic alone. It can fail, and never pass."
    )
    probes: Literal["auto", "quick", "all", "published"] = Field(
        "auto", description="The known-plaintext probes. auto is quick, where no other attack finds a leak."
    )
    calibration: Literal["short", "published"] = Field(
        "short", description="The planted leaks: 5 where a channel shows no leak, or the decoy study's 19 everywhere."
    )
    property: str | None = Field(
        None, description="A column of the data. Measures whether the server can tell its value."
    )
    secret: dict[str, str] = Field({}, description="NAME=PATTERN, or NAME=@COLUMN: a kind of secret to report apart.")
    policy: PolicyName = Field(
        "text", description="text: all gates decide. secrets: only the declared secrets and the utility gate do."
    )
    secret_limit: Annotated[dict[str, Annotated[float, Field(gt=0, lt=100)]], BeforeValidator(_parse_pairs)] = Field(
        {}, description="NAME=POINTS: the gate for one declared secret, in place of --limit."
    )
    seeds: int = Field(1, ge=1, le=1000, description="How many seeds to run and pool, counting up from --seed.")
    waive: dict[Channel, str] = Field({}, description="CHANNEL=REASON: accept that it is not measured.")
    limit: float = Field(1.0, gt=0, lt=100, description="The gate for all tokens and for spans, in points.")
    rare_limit: float = Field(1.0, gt=0, lt=100, description="The gate for rare tokens, in points.")
    utility_limit: float = Field(0.35, ge=0, description="The most held-out loss that a defense may add.")
    show_text: bool = Field(False, description="Show document text in the terminal and the reports.")
    junit: Path | None = Field(None, description="Write a JUnit XML file with one test case for each gate.")
    out: Path | None = Field(None, description="The run directory. The command's default is a new one under runs/.")

    @field_validator("waive", mode="before")
    @classmethod
    def _parse_waivers(cls, given: Any) -> dict[str, str]:
        waivers = {
            channel: reason for names, reason in _parse_pairs(given).items() for channel in _parse_channels(names)
        }
        for channel, reason in waivers.items():
            if not reason:
                raise ValueError(f"a waiver needs a reason, as in {channel}='why it is acceptable'")
        return waivers

    @field_validator("secret", mode="before")
    @classmethod
    def _parse_secrets(cls, given: Any) -> dict[str, str]:
        secrets = _parse_pairs(given)
        for name, pattern in secrets.items():
            if not pattern or not re.fullmatch(r"\w[\w -]{0,39}", name) or name in _METRICS:
                raise ValueError(r"give a name of your own and a pattern, as in 'record=MRN_\d+', or email=@COLUMN")
            try:
                re.compile("" if pattern.startswith("@") else pattern)
            except re.error as error:
                raise ValueError(f"the pattern of {name} is no regular expression: {error}") from error
        return secrets

    @model_validator(mode="before")
    @classmethod
    def _infer_mode(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_llama = values.get("runtime") == "llama.cpp" or values.get("ngl") is not None
        return {"mode": "inference"} | values if is_llama and not values.get("capture") else values

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if self.policy == "secrets" and not self.secret:
            raise ValueError("--policy secrets has nothing to test, so declare one with --secret NAME=PATTERN")
        if unknown := sorted(self.secret_limit.keys() - self.secret.keys()):
            raise ValueError(f"--secret-limit names {', '.join(unknown)}, so declare that with --secret")
        return self

    @model_validator(mode="after")
    def _check_runtime(self) -> Self:
        if self.ngl is not None and self.cut:
            raise ValueError("--ngl determines the cut, so give either --ngl or --cut")
        if self.tensor_split and (self.ngl is None or not sum(self.tensor_split)):
            raise ValueError("give --tensor-split with --ngl, and with a proportion above 0")
        if self.runtime == "llama.cpp" and not self.capture:
            if self.model and not self.model.lower().endswith(".gguf"):
                raise ValueError("llama.cpp runs a GGUF file, so give --model FILE.gguf")
            if self.mode == "training" or self.replicas > 1 or self.attacker_model == TRAINED:
                raise ValueError(
                    "llama.cpp only infers, on one server, so leave out --mode, --replicas and --attacker-model trained"
                )
        return self

    @model_validator(mode="after")
    def _check_traffic_source(self) -> Self:
        required_names = ("model", "data", "cut" if self.ngl is None else "ngl")
        if self.capture:
            capture_options = {"model", "cut", "device", "defense"}
            live_options = {"mode", "runtime", "ngl", "tensor_split", "answer_tokens", "seeds", "property"}
            unused = self.model_fields_set & {*RunOptions.model_fields, *live_options} - capture_options
            if unused:
                raise ValueError(
                    f"a capture is already recorded, so leave out {', '.join(map(_format_flag, sorted(unused)))}"
                )
            if self.attacker_model == TRAINED:
                raise ValueError("a capture holds no weights, so give --attacker-model their directory")
            if any(pattern.startswith("@") for pattern in self.secret.values()):
                raise ValueError("a capture has no columns, so give each --secret a pattern")
        elif missing := [name for name in required_names if getattr(self, name) is None]:
            raise ValueError(f"give {', '.join(map(_format_flag, missing))}, or --capture for recorded traffic")
        elif self.truth:
            raise ValueError("--truth goes with --capture")
        return self


class DemoOptions(DeviceOptions):
    out: Path | None = Field(None, description="A run directory, if you want to keep the reports.")


class RecordOptions(Options):
    model: ModelName | None = None
    cut: CutText | None = None
    mode: Mode = "training"
    defense: Defenses = []


class RecoverOptions(DeviceOptions):
    capture: Path | None = Field(None, description="A capture directory. Its truth is never read.")
    prompt: str | None = Field(None, description="In place of a capture: send this text, and print what is read.")
    model: ModelName | None = Field(None, description=f"With --prompt. {_MODEL}")
    cut: CutText | None = Field(None, description=f"With --prompt. {_CUT}")
    defense: Defenses = Field([], description="With --prompt: name:key=value,... or FILE.py:Class.")
    attack: str = Field("standard", description=_ATTACK)
    channel: Literal["forward", "gradient", "joint"] = Field(
        "joint", description="The messages to read: activations, gradients, or whichever there are."
    )
    attacker_model: ModelName | None = Field(None, description=_ATTACKER_MODEL)
    out: Path | None = Field(None, description="For a capture: the JSON Lines file to write.")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.capture and (self.prompt is not None or self.model or self.cut or self.defense):
            raise ValueError("a capture names its own system, so leave out --prompt, --model, --cut and --defense")
        if not self.capture and not (self.model and self.cut and (self.prompt or "").strip()):
            raise ValueError("give a capture, or --model, --cut and some text as --prompt")
        if not self.capture and (self.out or self.channel == "gradient"):
            raise ValueError("--prompt prints what the activations give, so leave out --out and --channel")
        return self


class ConvertOptions(DeviceOptions):
    path: Path = Field(description="A directory of exported files, or one file.")
    format: Literal["vllm", "arrays"] = Field(
        description="vllm: its extracted hidden states. arrays: safetensors, NumPy or raw float32 files."
    )
    model: ModelName = Field(description=_MODEL)
    cut: CutText = Field(description=_CUT)
    mode: Mode = Field("inference", description="training, if gradients cross the cut too.")
    defense: Defenses = Field([], description="The defenses that the system already applies, for the attacker.")
    out: Path = Field(description="The capture to write: a new directory.")


class SweepOptions(Options):
    study: Path = Field(description="A TOML file: an audit's options, and a [grid] table of lists.")
    ray: str | None = Field(None, min_length=1, description=_RAY)
    out: Path | None = Field(None, description="The sweep's directory. The same command resumes in it.")


class ReproduceOptions(Options):
    name: str = Field(description=f"One of {', '.join(REPRODUCTIONS)}, or {CATALOG} for the leaderboard of defenses.")
    data: Path = Field(Path(WIKITEXT), description="The text. The studies use WikiText-2, which is the default.")
    scale: Literal["small", "paper"] = Field("small", description="small fits 2 cores, and paper is the full design.")
    ray: str | None = Field(None, min_length=1, description=_RAY)
    model: ModelName | None = Field(None, description=f"For {CATALOG}: one model, in place of GPT-2 and SmolLM2.")
    cut: CutText | None = Field(None, description=f"For {CATALOG}: the cut of --model.")
    entry: Names = Field([], description=f"For {CATALOG}: run only the defenses of these names.")
    out: Path = Field(description="The study's directory. The same command resumes in it.")

    @field_validator("name")
    @classmethod
    def _check_study_name(cls, name: str) -> str:
        if name.lower() not in (*REPRODUCTIONS, CATALOG):
            raise make_unknown_name_error("study", name, (*REPRODUCTIONS, CATALOG))
        return name.lower()

    @model_validator(mode="after")
    def _check_catalog_options(self) -> Self:
        if self.name != CATALOG and (self.model or self.cut or self.entry):
            raise ValueError(f"--model, --cut and --entry go with the study {CATALOG}, so leave them out")
        if bool(self.model) != bool(self.cut):
            raise ValueError("give --model and --cut together")
        return self


class VerifyOptions(Options):
    folder: Path = Field(description="The --out directory of an audit.")


class KeysOptions(Options):
    folder: Path = Field(description="Gets the directories client/ and server/.")
    host: Names = Field(["localhost"], min_length=1, description="The name or address that clients connect to.")


class ServeOptions(SplitOptions):
    keys: Path = Field(description="The server's directory from `splitaudit keys`.")
    port: int = Field(ge=0, le=65535, description="0 takes any free port.")
    listen: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    record: Path | None = Field(None, description="Keep each session's view as a capture in this directory.")
    idle_timeout: float = Field(300, gt=0, le=86400, description="Seconds until a silent client is dropped.")
    max_clients: int = Field(4, ge=1, description="Clients at once. Each that trains has its own blocks.")


def _check_plugin_specs(values: dict[str, Any]) -> Iterator[str]:
    kinds: tuple[PluginKind, ...] = ("attack", "defense")
    for kind in kinds:
        for spec in _to_list(values.get(kind, [])):
            try:
                if isinstance(spec, str):
                    check_spec(kind, spec)
            except InputError as error:
                yield str(error)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
