"""What a chat model can do, as its template and its tokenizer tell. Neither is kept, since it may never be used."""

from lungfish.chat.formats.infill import infill_of
from lungfish.chat.probing import discover
from lungfish.chat.template import load_template
from lungfish.chat.vocabulary import load_tokenizer
from lungfish.messages.admission import Abilities
from lungfish.settings import ModelSpec


def read_abilities(spec: ModelSpec) -> Abilities:
    """Raises `StartupError` if the model's files are damaged."""
    added = {token.content for token in load_tokenizer(spec).get_added_tokens_decoder().values()}
    template = load_template(spec.path, spec.chat_template)
    return Abilities(
        template=template.source if template else "",
        thinks=bool(template and discover(template, added).style.thinks),
        fills=infill_of(added) is not None,
    )
