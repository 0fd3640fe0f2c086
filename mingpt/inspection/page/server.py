"""`mingpt explain --live`: the page with the model behind it, for this machine's browser alone."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden, MethodNotAllowed, NotFound, UnsupportedMediaType
from werkzeug.serving import BaseWSGIServer, make_server

from mingpt.errors import MingptError, UserError
from mingpt.inspection.page.explainer import Explainer

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 2**17
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _LocalRequest(Request):
    # Another name that leads here is a web site's, whose DNS has been pointed at this machine.
    trusted_hosts = [LOOPBACK, "localhost"]
    max_content_length = MAX_REQUEST_BYTES


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: str = ""
    ids: list[Annotated[int, Field(ge=0)]] = []  # in place of the prompt, once a token is appended
    off: list[str] = []
    step: int | None = None


def serve(
    explainer: Explainer, prompt: str | None, off: Sequence[str], port: int
) -> BaseWSGIServer:
    """A server that listens already. Its `serve_forever` answers."""
    page = explainer.live_page(prompt, off)
    worker = ThreadPoolExecutor(max_workers=1)  # one question's ablations must not reach another's

    @_LocalRequest.application
    def application(request: Request) -> Response:
        host = request.host  # this refuses any that is not trusted
        if request.origin not in (None, f"http://{host}"):
            raise Forbidden("Only the page itself may ask this model.")
        method = {"/": "GET", "/read": "POST"}.get(request.path)
        if method is None:
            raise NotFound
        if request.method != method:
            raise MethodNotAllowed([method])
        if method == "GET":
            return Response(page, headers=HEADERS, mimetype="text/html")
        if not request.is_json:
            raise UnsupportedMediaType
        try:
            answer, status = worker.submit(_answer, explainer, request.get_data()).result(), 200
        except MingptError as error:
            answer, status = {"error": str(error)}, 400
        return Response(json.dumps(answer), status, HEADERS, mimetype="application/json")

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # or it would list each request
    return make_server(LOOPBACK, port, application, threaded=True)


def _answer(explainer: Explainer, body: bytes) -> dict[str, Any]:
    try:
        question = _Question.model_validate_json(body)
    except ValidationError as error:
        raise UserError(f"The request cannot be read: {error.errors()[0]['msg']}.") from error
    ids = question.ids or explainer.encode(question.prompt)
    if max(ids) >= explainer.lm.tokenizer.vocab_size:
        raise UserError(f"This model has no token {max(ids)}.")
    if question.step not in (None, *explainer.history):
        raise UserError(f"The run has kept no weights from step {question.step}.")
    return explainer.read(ids, question.off, question.step) | {"typed": explainer.typed(ids)}
