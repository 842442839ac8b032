"""What to try after running out of memory. Each remedy is valid for the options that were given."""

from collections.abc import Iterator

from splitaudit.common.errors import is_gpu_out_of_memory
from splitaudit.config import options as o
from splitaudit.config.registry import get_spec_name


def describe_memory_remedies(options: o.Options, error: BaseException) -> str:
    """Return the message for `error`, which ended a command that ran with `options`."""
    is_on_gpu = is_gpu_out_of_memory(error)
    remedies = []
    if isinstance(options, o.SplitOptions) and not (isinstance(options, o.AuditOptions) and options.capture):
        remedies += [*_list_weight_remedies(options, is_on_gpu), *_list_size_remedies(options)]
    remedies += _list_attack_remedies(options)
    if is_on_gpu and isinstance(options, o.DeviceOptions) and options.device != "cpu":
        remedies.append("--device cpu")
    remedies.append(f"a {'GPU' if is_on_gpu else 'machine'} with more memory")
    message = f"Out of memory. Try {', or '.join(remedies)}."
    if isinstance(options, o.TrainOptions) and any(options.out.glob("private/checkpoint-*")):
        message += " Other training options need a new --out, as this one holds a checkpoint."
    return message


def _list_weight_remedies(options: o.SplitOptions, is_on_gpu: bool) -> Iterator[str]:
    is_inference_audit = isinstance(options, o.AuditOptions) and options.mode == "inference"
    is_frozen = isinstance(options, o.ClientOptions) and "latent" in (
        get_spec_name(str(spec)) for spec in options.defense
    )
    is_auto_bfloat16 = is_on_gpu and isinstance(options, o.AuditOptions) and (is_inference_audit or is_frozen)
    changes = []
    if isinstance(options, o.RunOptions) and not is_inference_audit and not is_frozen and options.tune != "lora":
        changes.append("--tune lora")
    if options.dtype == "float32" or (options.dtype == "auto" and not is_auto_bfloat16):
        has_peer = isinstance(options, o.ServeOptions) or (isinstance(options, o.RemoteOptions) and options.server)
        changes.append("--dtype bfloat16" + (" (the dtype on both client and server)" if has_peer else ""))
    if changes:
        yield " ".join(changes)


def _list_size_remedies(options: o.SplitOptions) -> Iterator[str]:
    if isinstance(options, o.RunOptions):
        if options.batch > 1:
            yield f"a --batch below {options.batch}"
        if not options.length:
            yield "--length N to truncate the documents"
        elif options.length > 2:
            yield f"a --length below {options.length}"
    if isinstance(options, o.GenerateOptions):
        yield "fewer --prompt options" if len(options.prompt) > 1 else "a shorter --prompt"
    generates = isinstance(options, o.GenerateOptions) or getattr(options, "mode", None) == "inference"
    if generates and isinstance(options, o.GenerateOptions | o.AuditOptions) and options.answer_tokens > 1:
        yield f"--answer-tokens below {options.answer_tokens}"
    if isinstance(options, o.ClientOptions) and options.replicas > 1 and not getattr(options, "server", None):
        yield "--replicas 1"


def _list_attack_remedies(options: o.Options) -> Iterator[str]:
    if isinstance(options, o.AuditOptions | o.RecoverOptions):
        attacks = [options.attack] if isinstance(options.attack, str) else options.attack
        if [get_spec_name(attack) for attack in attacks] != ["standard"]:
            yield "--attack standard alone"
        if options.capture:
            yield "a capture with shorter sequences or smaller batches"
    if isinstance(options, o.AuditOptions) and options.probes in ("all", "published"):
        yield "--probes quick"
