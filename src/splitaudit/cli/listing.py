"""The attacks, defenses and presets, at the end of a command's help."""

from typing import Any

from typer.core import TyperCommand

from splitaudit.config.presets import PRESETS
from splitaudit.config.registry import PluginKind, list_plugins


class CommandWithPlugins(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        options = {parameter.name for parameter in self.params}
        plugin_kinds: tuple[PluginKind, ...] = ("attack", "defense")
        for kind in filter(options.__contains__, plugin_kinds):
            rows = []
            for name, plugin in list_plugins(kind).items():
                settings = ", ".join(f"{key}={value}" for key, value in (plugin.settings or {}).items())
                rows.append((name, plugin.description.replace("`", "") + f" [{settings}]" * bool(settings)))
            with formatter.section(f"{kind.capitalize()}s, as name:key=value,..."):
                formatter.write_dl(rows)
        if "preset" in options:
            with formatter.section("Presets"):
                formatter.write_dl([(name, preset.details) for name, preset in PRESETS.items()])
