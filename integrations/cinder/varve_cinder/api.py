"""Varve's admin API. Knows nothing of Cinder."""

import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

TIMEOUT_SECONDS = 120

Json = dict[str, Any]


class ApiError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def route(*parts: str) -> str:
    return "".join("/" + urllib.parse.quote(part, safe="") for part in parts)


class Api:
    def __init__(self, url: str, token: str, authority: str | None) -> None:
        self._base = url.rstrip("/") + "/api/v1"
        self._token = token
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authority))
        # A proxy from the environment would see the token.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def call(self, method: str, path: str, body: Json | None = None, unless: str = "") -> Json:
        """An error with the code `unless` gives an empty answer."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._base + path, data, {"Content-Type": "application/json"}, method=method
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            try:
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    return dict(json.load(response))
            except urllib.error.HTTPError as refusal:
                error = json.load(refusal)["error"]
        except (OSError, ValueError, KeyError, TypeError) as cause:
            raise ApiError(
                "unavailable", f"Varve's admin API does not answer at {self._base}: {cause}"
            ) from cause
        if error["code"] != unless:
            raise ApiError(error["code"], error["message"])
        return {}
