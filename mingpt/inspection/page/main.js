// The selection, the keyboard, and the start.
function show(reading, selection = {}) {
  state.reading = reading;
  decodedArrays.clear();
  buildPrompt();
  drawSteps();
  select(selection);
}

function select(change) {
  const { tokens, attention } = state.reading;
  const clamp = (value, size) => Math.max(0, Math.min(size - 1, value));
  Object.assign(state, change);
  state.position = clamp(state.position, tokens.length);
  state.layer = clamp(state.layer, attention.length);
  state.head = clamp(state.head, attention[state.layer]?.heads ?? 1);
  drawSelection();
  drawAttention();
  drawLens();
  drawNext();
  if (data.live) drawSwitches();
}

function onKey(event) {
  const isTyping = event.target.matches("textarea, input[type=range]");
  if (isTyping || event.altKey || event.ctrlKey || event.metaKey) return;
  const { position, layer, head } = state;
  const moves = event.target.matches(".head")
    ? { ArrowLeft: { head: head - 1 }, ArrowRight: { head: head + 1 },
        ArrowUp: { layer: layer - 1 }, ArrowDown: { layer: layer + 1 } }
    : { ArrowLeft: { position: position - 1 }, ArrowRight: { position: position + 1 },
        Home: { position: 0 }, End: { position: Infinity } };
  if (event.key in moves) {
    event.preventDefault();
    select(moves[event.key]);
  }
}

function start() {
  document.title = `${data.title} · mingpt explain`;
  byId("title").textContent = data.title;
  state.reading = data.readings[0];
  for (const input of all("#sliders input")) {
    const value = data.defaults[input.id] ?? 0;
    input.max = Math.max(input.max, value);
    input.value = value;
    input.addEventListener("input", drawNext);
  }
  buildHeads();
  buildSteps();
  if (data.live) buildLive();
  document.addEventListener("keydown", onKey);
  addEventListener("resize", () => {
    drawSteps();
    drawAttention();
  });
  show(state.reading, { position: Infinity });
}

start();
