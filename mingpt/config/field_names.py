"""The names that datasets usually give fields and speakers. Earlier names are preferred."""

import re

TEXT = (
    *("text", "content", "body", "document", "article", "story", "sentence", "tweet", "post"),
    *("review", "comment", "lyrics", "poem", "quote", "code", "message"),
)
MESSAGES = ("messages", "conversations", "conversation", "dialog", "turns", "chat", "contents")
PROMPT = (
    *("prompt", "instruction", "question", "q", "query", "problem", "user", "human", "input"),
    *("inputs", "input_text", "context", "질문", "问题", "質問", "pregunta", "frage", "вопрос"),
    *("article", "document", "dialogue", "text", "content", "body", "source", "src"),
)
# A dot leads into a nested value. SQuAD lists several right answers, and the first is taken.
RESPONSE = (
    *("response", "completion", "output", "answer", "answers.text.0", "answers.0.text"),
    *("answers.0", "a", "reply", "assistant", "solution", "target", "targets", "target_text"),
    *("tgt", "chosen", "답변", "回答", "答案", "respuesta", "antwort", "ответ", "summary"),
    *("highlights", "correct_answer", "correct"),
)
# Where no name is a usual one, these words within a name tell the prompt from the response.
PROMPT_WORDS = frozenset(("prompt", "instruction", "question", "query", "input", "user", "human"))
RESPONSE_WORDS = frozenset(("response", "completion", "output", "answer", "reply", "assistant"))
SYSTEM = ("system", "system_prompt")
# All of these that a row has belong to its prompt, in this order.
PROMPT_PARTS = (
    *SYSTEM,
    *("context", "passage", "paragraph", "schema", "prompt", "instruction", "question", "query"),
    *("input", "options", "choices"),
)
USUAL = frozenset((*TEXT, *MESSAGES, *PROMPT, *RESPONSE, *PROMPT_PARTS))
# A first row that holds one of these words is a header, even if it looks like the rows below it.
HEADER_WORDS = USUAL - {"a", "q"} | {
    *("id", "name", "firstname", "surname", "title", "word", "item", "term", "line", "phrase"),
    *("value", "label", "city", "country", "english", "translation", "nom", "prénom", "nombre"),
    *("nome", "vorname", "wort", "имя", "слово", "이름", "단어", "名前", "姓名", "名字", "名称"),
}

CONTENT = ("content", "value", "text", "parts", "message", "utterance")  # of a message
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("bard", "bing", "agent", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}


def folded(name: str) -> str:
    """The form in which names are compared, so that case and padding make no difference."""
    return name.strip().casefold()


def words_of(name: str) -> set[str]:
    """The words in a name such as 'User Questions' or 'answer_text', also without a plural's s."""
    words = re.findall(r"[^\W\d_]+", folded(name))
    return {*words, *(word.removesuffix("s") for word in words)}
