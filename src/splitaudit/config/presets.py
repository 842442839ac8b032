"""Named sets of options. Options that the user gives win, and their defenses follow the preset's."""

from dataclasses import dataclass
from typing import Any

from splitaudit.config.registry import get_spec_name


@dataclass(frozen=True)
class Preset:
    description: str
    options: dict[str, Any]

    @property
    def details(self) -> str:
        settings = {key: " ".join(value) if isinstance(value, list) else value for key, value in self.options.items()}
        return f"{self.description} [{', '.join(f'{key}: {value}' for key, value in settings.items())}]"

    def apply_to(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the preset's options, overridden by `given`. The defenses in `given` follow the preset's."""
        defenses, user_defenses = list(self.options["defense"]), given["defense"]
        # A system has one codec, so the user's replaces the preset's.
        if user_defenses and get_spec_name(str(user_defenses[0])) == get_spec_name(defenses[0]):
            defenses[0], *user_defenses = user_defenses
        return self.options | given | {"defense": defenses + user_defenses}


def _build_latent_preset(description: str, *defenses: str) -> Preset:
    receiver_defenses = ["clip:norm=1,on=response", "noise:std=0.35,on=response", "clip:norm=1,on=activation_grad"]
    specs = ["latent:width=64", *defenses, "rotate", *receiver_defenses]
    return Preset(description, {"defense": specs, "steps": 2000, "documents": 1024, "learning_rate": 3e-4})


_PUBLISHED = ("clip:norm=1", "noise:std=0.35", "leaky-decoys", "permute")
_PUBLISHED_FIX = ("clip:norm=0.01,on=response_grad", "noise:std=0.0035,on=response_grad")

PRESETS = {
    "safe-decoys": _build_latent_preset("The latent system, with decoys that cannot be told from real rows.", "decoys"),
    "helpful-decoys": Preset(
        "Safe decoys with a clean response, so that the server helps. Its gates held on 16-token sentences.",
        {"defense": ["latent", "decoys", "rotate"], "length": 16, "short": "skip", "documents": 3600}
        | {"steps": 1000, "batch": 4, "learning_rate": 1e-3},
    ),
    "leaky-decoys": _build_latent_preset("The decoy study's system. Its gradient gives away every decoy.", *_PUBLISHED),
    "leaky-decoys-with-fix": _build_latent_preset(
        "The same with the study's gradient fix. Its decoys still show.", *_PUBLISHED, *_PUBLISHED_FIX
    ),
}
