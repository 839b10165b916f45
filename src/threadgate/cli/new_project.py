"""`threadgate init`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

_TEMPLATE = Path(__file__).parent / "template"


class ModelProvider(NamedTuple):
    package: str
    variables: tuple[str, ...]
    # Behind any URL but OpenAI's own, this client leaves token counts out of streams unless it is told to ask.
    options: str = ""


# A table, because a package name made from a mistyped provider could be anybody's.
PROVIDERS = {
    "anthropic": ModelProvider("langchain-anthropic", ("ANTHROPIC_API_KEY",)),
    "azure_openai": ModelProvider(
        "langchain-openai",
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "OPENAI_API_VERSION"),
        ", stream_usage=True",
    ),
    "bedrock_converse": ModelProvider("langchain-aws", ("AWS_REGION", "AWS_PROFILE")),
    "deepseek": ModelProvider("langchain-deepseek", ("DEEPSEEK_API_KEY",), ", stream_usage=True"),
    "google_genai": ModelProvider("langchain-google-genai", ("GOOGLE_API_KEY",)),
    "groq": ModelProvider("langchain-groq", ("GROQ_API_KEY",)),
    "mistralai": ModelProvider("langchain-mistralai", ("MISTRAL_API_KEY",)),
    "ollama": ModelProvider("langchain-ollama", ("OLLAMA_HOST",)),
    "openai": ModelProvider("langchain-openai", ("OPENAI_API_KEY", "OPENAI_BASE_URL"), ", stream_usage=True"),
}


def write_new_project(folder: Path, model: str) -> None:
    files = {folder / name: text for name, text in _render(model)}
    if taken := [str(file.relative_to(folder)) for file in files if os.path.lexists(file)]:
        raise click.ClickException(f"{folder} already has {', '.join(taken)}. Nothing was written: name a new folder.")
    try:
        for parent in sorted({file.parent for file in files}):
            parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            with file.open("x", encoding="utf-8") as new:
                new.write(text)
    except OSError as error:
        raise click.ClickException(f"Cannot create {error.filename or folder}: {error.strerror}.") from None
    click.echo(f"Wrote an agent on {model}. {folder / 'README.md'} says how to test and run it.")


def _render(model: str) -> Iterator[tuple[str, str]]:
    name, _, model_name = model.partition(":")
    provider = PROVIDERS.get(name)
    if provider is None or not re.fullmatch(r"[\w.:/@+-]+", model_name, re.ASCII):
        raise click.BadParameter(
            f"write it as provider:name, where provider is one of {', '.join(PROVIDERS)}. For another that LangChain"
            " knows, start with one of these, then change graph.py and requirements.txt.",
            param_hint="--model",
        )
    fields = {
        "model": model,
        "options": provider.options,
        "package": provider.package,
        "variables": "\n".join(f"# {variable}=" for variable in provider.variables),
    }
    for source in sorted(_TEMPLATE.rglob("*.template")):
        text = re.sub(r"<<(\w+)>>", lambda found: fields[found[1]], source.read_text(encoding="utf-8"))
        yield str(source.relative_to(_TEMPLATE).with_suffix("")), text
