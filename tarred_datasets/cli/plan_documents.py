"""The documents of a step, for `tarred plan`."""

from typing import Any

import click

from tarred_datasets.cli.terminal import line, plain


def print_documents(ranks: list[dict[str, Any]]) -> None:
    for rank in ranks:
        for document in rank["documents"]:
            _print_document(rank["rank"], document)
    if "text" not in ranks[0]["documents"][0]:
        line("These are token IDs. Give --tokenizer to see their text.", err=True)


def _print_document(rank: int, document: dict[str, Any]) -> None:
    first, count = document["offset"], len(document["tokens"])
    facts = [f"rank {rank}", f"row {document['row']} ({document['key']})", document["source"]]
    facts += [f"{name} {document[name]}" for name in ("number", "id") if document[name] is not None]
    click.echo(plain(", ".join([*facts, f"tokens {first} to {first + count}"])).replace("\n", "\\n"))
    content = document["text"] if "text" in document else " ".join(map(str, document["tokens"]))
    click.echo("".join(f"    {own}\n" for own in plain(content).split("\n")))
