"""The `latentmark` command. It parses options and prints results, and has no watermarking logic of its own."""

import sys
import traceback

import typer

from latentmark.backends.registry import BACKENDS, get_backends_with_heads
from latentmark.cli import attack, bench, demo, detect, embed, fit, keygen, quickstart, train
from latentmark.cli.output import EXIT_ERROR, print_error
from latentmark.errors import LatentmarkError


def create_app() -> typer.Typer:
    app = typer.Typer(
        help="A keyed audio watermark that survives neural codecs.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they can print local variables, and so a key
    )
    all_backends = format_backend_list(list(BACKENDS))
    app.command("quickstart")(quickstart.run_quickstart)
    app.command("keygen")(keygen.run_keygen)
    app.command("embed", epilog=all_backends)(embed.run_embed)
    app.command("detect", epilog=all_backends)(detect.run_detect)
    app.command("attack")(attack.run_attack)
    app.command("demo")(demo.run_demo)
    app.command("space")(demo.run_space)
    app.command("fit", epilog=format_backend_list(get_backends_with_heads()))(fit.run_fit)
    app.command("train")(train.run_train)
    app.add_typer(bench.app, name="bench")
    return app


def format_backend_list(names: list[str]) -> str:
    rows = (f"  {name:<18}{BACKENDS[name].description}" for name in names)
    return "\n".join(["\b", "Backends:", *rows])  # \b tells Click not to rewrap the paragraph


def main() -> None:
    try:
        create_app()(prog_name="latentmark")
    except LatentmarkError as error:
        print_error(error)
        sys.exit(EXIT_ERROR)
    except Exception:  # Python's own exit status would be 1, which means that no watermark was found
        traceback.print_exc()
        sys.exit(EXIT_ERROR)
