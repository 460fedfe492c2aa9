"""Our own format: an Orbax checkpoint of the packed layout. `docs/converted-format.md` specifies it."""

from jaxinfer.formats.converted.destination import check_destination
from jaxinfer.formats.converted.manifest import is_converted
from jaxinfer.formats.converted.reader import open_converted
from jaxinfer.formats.converted.writer import write_converted

__all__ = ["check_destination", "is_converted", "open_converted", "write_converted"]
