"""The `data` section."""

from megadiff.config.section import Section


class DataConfig(Section):
    path: str | None = None
    mask_documents: bool = False
