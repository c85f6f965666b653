"""What a reply syntax must say, and the shapes that most share. The syntaxes themselves are in `formats`."""

from lungfish.chat.syntax.base import Sample, Syntax
from lungfish.chat.syntax.headed import Headed
from lungfish.chat.syntax.tagged import Tagged

__all__ = ["Headed", "Sample", "Syntax", "Tagged"]
