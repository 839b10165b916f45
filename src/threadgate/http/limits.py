"""The configured limits on what a request may send or ask for."""

from dataclasses import dataclass

from pydantic import BaseModel

from threadgate.errors import InvalidRequest
from threadgate.settings import Settings


@dataclass(frozen=True, slots=True)
class RequestLimits:
    body_bytes: int
    json_depth: int
    json_values: int
    metadata_bytes: int
    config_bytes: int
    page_size: int

    @classmethod
    def of(cls, settings: Settings) -> RequestLimits:
        return cls(
            settings.max_body_bytes,
            settings.max_json_depth,
            settings.max_json_values,
            settings.max_metadata_bytes,
            settings.max_config_bytes,
            settings.max_page_size,
        )

    def fit_page(self, query: BaseModel) -> None:
        """Refuses a `limit` over the page size if the client gave it, and lowers it if it is the model's default."""
        fields = vars(query)
        if fields["limit"] > self.page_size:
            if "limit" in query.model_fields_set:
                raise InvalidRequest(f"limit: a page holds at most {self.page_size} entries.")
            fields["limit"] = self.page_size
