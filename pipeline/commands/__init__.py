"""The Typer app: one thin file per command or small group."""
