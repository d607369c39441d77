"""The `commlib` command."""


def main() -> None:
    from commlib.cli.app import main  # not at the top, so that each rank of `run` is spared typer

    main()
