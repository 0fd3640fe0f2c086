// With `--live`, each change is a question to server.py, whose answer is a new reading.
const live = { question: {}, isWaiting: false, isStale: false };
const shownIds = () => state.reading.tokens.map(({ id }) => id);
const isFull = () => state.position + 1 >= data.live.limit;

// One question is under way at a time. Changes that come meanwhile are asked together afterwards.
async function ask(change) {
  Object.assign(live.question, change);
  live.isStale = true;
  if (live.isWaiting) return;
  live.isWaiting = true;
  document.body.setAttribute("aria-busy", true);
  while (live.isStale) {
    live.isStale = false;
    await fetchReading({ ...live.question });
  }
  live.isWaiting = false;
  document.body.setAttribute("aria-busy", false);
  drawSwitches();
}

async function fetchReading(question) {
  let answer = { error: "The model does not answer. Is `mingpt explain --live` still running?" };
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch("read", { method: "POST", headers, body: JSON.stringify(question) });
    answer = response.status === 413 ? { error: "The prompt is far too long." } : await response.json();
  } catch {}
  byId("problem").textContent = answer.error ?? "";
  document.body.classList.toggle("outdated", "error" in answer);
  if (answer.error) return;
  const isAppended = question.ids.length && question.ids === live.question.ids;
  const isNewText = String(shownIds()) !== String(answer.tokens.map(({ id }) => id));
  if (isAppended && isNewText && answer.typed !== null) byId("prompt").value = answer.typed;
  show(answer, isNewText ? { position: Infinity } : {});
}

// The token takes the place of whatever followed the chosen position.
function appendToken(id) {
  if (!isFull()) ask({ prompt: "", ids: [...shownIds().slice(0, state.position + 1), id] });
}

function switchOff(name, isOff) {
  const others = live.question.off.filter((each) => each !== name);
  ask({ off: isOff ? [...others, name] : others });
}

function drawSwitches() {
  byId("full").hidden = !isFull();
  if (state.reading.attention.length) {
    byId("head-off").name = headName(state.layer, state.head);
    byId("head-off-name").textContent = `Switch off head ${byId("head-off").name}`;
  }
  for (const box of all(".switch input")) box.checked = live.question.off.includes(box.name);
}

function buildLive() {
  live.question = { prompt: "", ids: shownIds(), off: state.reading.off, step: state.reading.step };
  for (const element of all(".live")) element.hidden = false;
  byId("prompt").value = data.live.prompt;
  byId("prompt").addEventListener("input", () => ask({ prompt: byId("prompt").value, ids: [] }));
  byId("sublayers-panel").hidden = !data.live.sublayers.length;
  byId("sublayers").append(...data.live.sublayers.map((name) => holding(
    make("label", "", { class: "switch" }), make("input", "", { type: "checkbox", name, autocomplete: "off" }), name)));
  for (const box of all(".switch input")) box.addEventListener("change", () => switchOff(box.name, box.checked));
  byId("all-on").addEventListener("click", () => ask({ off: [] }));
}
