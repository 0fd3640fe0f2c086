// The panels that show one reading: the prompt, attention, the next token and each layer's guess.
const WEIGHT_COLOUR = [66, 120, 230];

function tokenStrip(describe) {
  return state.reading.tokens.flatMap((token, place) => {
    const chip = describe(place, visible(token.text));
    chip.classList.add("token");
    if (token.part) chip.setAttribute("bytes", token.part);
    return token.text.endsWith("\n") ? [chip, make("br")] : [chip];
  });
}

// Only the chosen element is a stop for Tab. It keeps the focus, and stays in sight in its box.
function markSelected(box, elements, chosen) {
  for (const element of elements) {
    element.setAttribute("aria-selected", element === chosen);
    element.tabIndex = element === chosen ? 0 : -1;
  }
  if (box.contains(document.activeElement)) chosen.focus();
  const outer = box.getBoundingClientRect(), inner = chosen.getBoundingClientRect();
  const overhang = (start, end) => Math.min(start - 4, 0) || Math.max(end + 4, 0);
  box.scrollBy(overhang(inner.left - outer.left, inner.right - outer.right),
    overhang(inner.top - outer.top, inner.bottom - outer.bottom));
}

// Replacing a box's buttons would otherwise drop the keyboard's focus.
function refill(box, children, nextFocus) {
  const hadFocus = box.contains(document.activeElement);
  box.replaceChildren(...children);
  if (hadFocus) box.querySelector(nextFocus)?.focus({ preventScroll: true });
}

function buildPrompt() {
  const { tokens, losses } = state.reading, uniformLoss = Math.log(data.vocabulary);
  byId("facts").textContent = `${count(data.parameters)} parameters · ${tokens.length} tokens`
    + (losses.length ? ` · mean loss ${(sum(losses) / losses.length).toFixed(3)}` : "");
  refill(byId("tokens"), tokenStrip((position, text) => {
    const amount = Math.min(1, (losses[position - 1] ?? 0) / uniformLoss);
    const chip = make("button", text, { role: "option", "data-position": position }, amount);
    chip.addEventListener("click", () => select({ position }));
    return chip;
  }), "button");
}

function drawSelection() {
  const { tokens, losses, labels } = state.reading, place = state.position;
  const chips = all("#tokens .token"), { id, part } = tokens[place], loss = losses[place - 1];
  markSelected(byId("tokens"), chips, chips[place]);
  const bytes = part ? `, only the bytes ${labels[id]}` : "";
  const surprise = place === 0 ? "The first token is given, so it has no loss."
    : `The model gave it ${percent(Math.exp(-loss))}: a loss of ${loss.toFixed(3)}.`;
  byId("selection").textContent = `Position ${place}: ${quoted(place)} (id ${id}${bytes}). ${surprise}`;
  for (const span of all(".chosen")) span.textContent = `${quoted(place)} at position ${place}`;
  for (const span of all(".legend")) span.hidden = place === tokens.length - 1;
}

function buildHeads() {
  const layers = state.reading.attention;
  byId("attention").hidden = !layers.length;
  byId("no-attention").hidden = layers.length > 0;
  if (!layers.length) return;
  const heads = (layer) => Array.from({ length: layers[layer].heads }, (_, head) => head);
  const row = (title, cells) =>
    holding(make("div", "", { role: "row" }), make("span", title, { role: "rowheader" }), ...cells);
  const cell = (layer, head) => {
    const name = `Layer ${layers[layer].block}, head ${head}`;
    const button = make("button", "", { class: "head", role: "gridcell", title: name,
      "aria-label": name, "data-layer": layer, "data-head": head });
    button.addEventListener("click", () => select({ layer, head }));
    return holding(button, make("canvas"));
  };
  byId("heads").append(
    row("head", heads(0).map((head) => make("span", head, { role: "columnheader" }))),
    ...layers.map(({ block }, layer) => row(`layer ${block}`, heads(layer).map((h) => cell(layer, h)))));
}

// Each row is scaled to its peak. Where keys share a pixel, the largest weight colours it.
function paint(canvas, rows, width) {
  [canvas.width, canvas.height] = [width, rows.length];
  const image = new ImageData(width, rows.length), longest = rows.at(-1).length;
  rows.forEach((row, y) => {
    const peak = Math.max(...row);
    row.forEach((weight, key) => {
      const at = 4 * (y * width + Math.floor((key * width) / longest));
      image.data.set([...WEIGHT_COLOUR, Math.max(image.data[at + 3], (255 * weight) / peak)], at);
    });
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawAttention() {
  const { attention, tokens, off } = state.reading, { layer, head, position } = state;
  if (!attention.length) return;
  const buttons = all(".head");
  const width = Math.min(position + 1, Math.max(1, buttons[0].clientWidth >> 1));
  for (const button of buttons) {
    const place = [+button.dataset.layer, +button.dataset.head];
    paint(button.firstChild, [attentionRow(...place, position)], width);
    const names = [headName(...place), headName(place[0], "attn")];
    button.classList.toggle("off", names.some((name) => off.includes(name)));
  }
  markSelected(byId("heads"), buttons,
    buttons.find(({ dataset }) => +dataset.layer === layer && +dataset.head === head));

  const row = attentionRow(layer, head, position), peak = Math.max(...row), top = row.indexOf(peak);
  byId("head-name").textContent = `Layer ${attention[layer].block}, head ${head}: `
    + `${percent(peak)} on ${quoted(top)} at position ${top}`;
  byId("attended").replaceChildren(...tokenStrip((key, text) => key > position
    ? make("span", text, { class: "later" })
    : holding(make("span", text, { "data-weight": row[key] }, row[key] / peak),
      make("small", percent(row[key])))));
  paint(byId("map"), tokens.map((_, query) => attentionRow(layer, head, query)), tokens.length);
}

function candidate(tag, id) {
  const follows = id === state.reading.tokens[state.position + 1]?.id;
  return make(tag, state.reading.labels[id], { class: follows ? "label actual" : "label" });
}

function drawLens() {
  byId("lens-panel").hidden = !state.reading.lens.length;
  byId("lens").replaceChildren(...state.reading.lens.map(({ ids, p }, layer) => {
    const guesses = ids[state.position].map((id, rank) => {
      const chance = p[state.position][rank];
      return holding(make("td", "", {}, chance), candidate("span", id), make("small", percent(chance)));
    });
    return holding(make("tr"), make("th", `layer ${layer}`, { scope: "row" }), ...guesses);
  }));
}

function sliderOptions() {
  const options = { min_p: data.defaults.min_p };
  for (const input of all("#sliders input")) {
    options[input.id] = +input.value;
    input.nextElementSibling.value = input.id === "top_k" && input.value === "0" ? "off" : input.value;
  }
  return options;
}

function drawNext() {
  const { next, intact, off, labels } = state.reading, place = state.position;
  const options = sliderOptions(), logits = rowOf(next.logits, place), ids = next.ids[place];
  const { probabilityOf, candidates } = filtered(logits, options);
  const chances = ids.map((_, rank) => probabilityOf(logits[rank]));
  const intactChanceOf = intact && filtered(rowOf(intact.logits, place), options).probabilityOf;
  const before = intact && rowOf(intact.listed, place).map(intactChanceOf);

  refill(byId("next"), ids.map((id, rank) => {
    const p = chances[rank];
    const row = make("tr", "", { "data-id": id, "data-p": p, class: p ? "" : "dropped" });
    if (data.live) row.addEventListener("click", () => appendToken(id));
    return holding(row,
      holding(make("td"), candidate(data.live ? "button" : "span", id)),
      holding(make("td"), make("div", "", { class: "bar" }, p)),
      make("td", percent(p), { class: "chance" }),
      ...(intact ? [make("td", `was ${percent(before[rank])}`, { class: "was" })] : []));
  }), "button");
  const rest = percent(Math.max(0, 1 - sum(chances)));
  byId("rest").textContent = `${count(candidates)} of ${count(data.vocabulary)} tokens can be drawn.`
    + (candidates > ids.length ? ` Those not shown hold ${rest}.` : "");
  byId("ablation").hidden = !intact;
  const now = `${quote(labels[ids[0]])}, at ${percent(chances[0])}`;
  const was = intact ? ` With all on, it was ${quote(labels[intact.likeliest[place]])}, at ${percent(intactChanceOf(0))}.` : "";
  // On a narrow screen this table is out of sight of the switches, so the line stands there too.
  byId("effect").textContent = `The likeliest next token is ${now}.${was}`;
  byId("moved").textContent = `Switched off: ${off.join(", ")}. ${byId("effect").textContent}`;
}
