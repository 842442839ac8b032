"""Options, the frozen configuration objects and the plug-in registry."""
