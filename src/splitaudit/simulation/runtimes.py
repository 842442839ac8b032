"""Starting the system under audit in the runtime that `--runtime` names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from splitaudit.common.errors import InputError
from splitaudit.common.extras import require_extra
from splitaudit.common.wire import Cut
from splitaudit.config.objects import SystemConfig
from splitaudit.corpus.documents import DatasetSplit, Document
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.devices import choose_device
from splitaudit.models.hidden_state_cache import HiddenStates
from splitaudit.models.tokenizer_loading import load_tokenizer
from splitaudit.runtime.training import compute_held_out_loss
from splitaudit.simulation.artifacts import TrainingArtifacts
from splitaudit.simulation.target import TargetSystem

if TYPE_CHECKING:
    from splitaudit.simulation.llama_client import LlamaClient

# A defense of text may lengthen a sequence, so llama.cpp's context has room for this multiple of it.
CONTEXT_LENGTH_FACTOR = 3


@contextmanager
def start_target_system(
    system: SystemConfig, split: DatasetSplit, artifacts: TrainingArtifacts, hidden_states: HiddenStates | None = None
) -> Iterator[TargetSystem]:
    """Its client and server are those of a deployment. They start only when a result is missing from `artifacts`."""
    system_class = LlamaTargetSystem if system.runtime == "llama.cpp" else TargetSystem
    with ExitStack() as exit_stack:
        target_system = system_class(system, split, artifacts, hidden_states, exit_stack)
        yield target_system
        # A report must not keep a model in memory.
        vars(target_system).pop("client", None)


def check_runtime(system: SystemConfig) -> None:
    """Raise InputError if the runtime of `system` is not installed, or cannot run its defenses."""
    if system.runtime == "llama.cpp":
        require_extra("llama-cpp", "--runtime llama.cpp")
        defenses = DefensePipeline(system.defenses)
        for stage in defenses.stages[: defenses.runnable_count]:
            if stage.properties.acts_on != "text":
                raise InputError(
                    f"llama.cpp cannot run {stage.description}, as it takes only defenses of text. "
                    "Leave out --runtime, to audit the same weights in PyTorch."
                )


class LlamaTargetSystem(TargetSystem):
    """Inference in llama.cpp."""

    @cached_property
    def client(self) -> "LlamaClient":  # type: ignore[override]
        from splitaudit.importers.llama_cpp import LlamaRunner
        from splitaudit.simulation.llama_client import LlamaClient

        system = self._runnable_system
        defenses = DefensePipeline(system.defenses)
        defenses.tokenizer = load_tokenizer(system.model)
        self._trained_defense_state = defenses.state_dict()
        max_length = max(len(document.tokens) for document in self.split.held_out)
        max_length = max_length * (CONTEXT_LENGTH_FACTOR if defenses.stages else 1) + system.answer_tokens
        uses_gpu = choose_device(system.device).type != "cpu"
        runner = LlamaRunner(system.model, Cut.parse(system.cut), max_length, uses_gpu)
        self._exit_stack.callback(runner.close)
        return LlamaClient(runner, defenses, self._generator, self._step_recorder)

    def _send_activations(self, documents: Sequence[Document]) -> None:
        """llama.cpp runs the whole graph."""
        compute_held_out_loss(self.client, documents)  # type: ignore[arg-type]

    @contextmanager
    def _replace_responses(self, transform: Callable[[Tensor], Tensor]) -> Iterator[None]:
        self.client.runner.transform_response = transform
        try:
            yield
        finally:
            self.client.runner.transform_response = None
