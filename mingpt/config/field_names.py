"""The names that datasets usually give fields and speakers. Earlier names are preferred."""

TEXT = (
    *("text", "content", "body", "document", "article", "story", "sentence", "tweet", "post"),
    *("review", "comment", "lyrics", "poem", "quote", "code", "message"),
)
MESSAGES = ("messages", "conversations", "conversation", "dialog", "turns", "chat", "contents")
PROMPT = (
    *("prompt", "instruction", "question", "q", "query", "problem", "user", "human", "input"),
    *("inputs", "input_text", "context", "질문", "问题", "質問", "pregunta", "frage", "вопрос"),
    *("article", "document", "dialogue", "text", "source", "src"),
)
# A dot leads into a nested value. SQuAD lists several right answers, and the first is taken.
RESPONSE = (
    *("response", "completion", "output", "answer", "answers.text.0", "answers.0.text"),
    *("answers.0", "a", "reply", "assistant", "solution", "target", "targets", "target_text"),
    *("tgt", "chosen", "답변", "回答", "答案", "respuesta", "antwort", "ответ", "summary"),
    "highlights",
)
SYSTEM = ("system", "system_prompt")
# All of these that a row has belong to its prompt, in this order.
PROMPT_PARTS = (
    *(
        *SYSTEM,
        "context",
        "passage",
        "paragraph",
        "schema",
        "prompt",
        "instruction",
        "question",
        "query",
    ),
    *("input", "options", "choices"),
)
USUAL = frozenset((*TEXT, *MESSAGES, *PROMPT, *RESPONSE, *PROMPT_PARTS))

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}


def folded(name: str) -> str:
    """The form in which names are compared, so that case and padding make no difference."""
    return name.strip().casefold()
