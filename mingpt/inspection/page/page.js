"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const T = data.tokens.length;
const SHOWN_TOKENS = 12;
const state = { position: T - 1, layer: 0, head: 0 };

// The user's text only ever enters the page here, as text.
function make(tag, text = "", attributes = {}, amount = null) {
  const element = document.createElement(tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (amount !== null) element.style.setProperty("--amount", amount.toFixed(4));
  return element;
}

const percent = (p) => (p > 0 && p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
const visible = (text) =>
  text.replace(/[\0-\x1f\x7f]/g, (c) =>
    c === "\n" ? "↵" : c === "\x7f" ? "␡" : String.fromCharCode(0x2400 + c.charCodeAt(0)));
const quoted = (place) => `“${visible(data.tokens[place].text)}”`;

const attention = data.attention.map(({ weights }) =>
  new DataView(Uint8Array.from(atob(weights), (c) => c.charCodeAt(0)).buffer));

// Each head is stored as a triangle: query 0 has one weight, query 1 has two, and so on.
function attentionRow(layer, head, query) {
  const start = (head * T * (T + 1)) / 2 + (query * (query + 1)) / 2;
  return Array.from({ length: query + 1 }, (_, key) =>
    attention[layer].getUint16(2 * (start + key), true) / 65535);
}

// The filters of mingpt/sampling.py, on logits that are sorted and, in the tail, grouped.
function nextTokenProbabilities({ logits, counts }, { temperature, top_k, top_p, min_p }) {
  const isGreedy = temperature === 0 || top_k === 1;
  const weights = logits.map((logit, i) => (isGreedy ? +(i === 0) : Math.exp(logit / temperature)));
  const kept = [...counts];
  const total = () => weights.reduce((sum, weight, i) => sum + weight * kept[i], 0);
  const keepUntil = (budget, costOf) => {
    let floor = Infinity; // tokens that tie with the last one kept stay too
    kept.forEach((count, i) => {
      if (budget > 0) {
        kept[i] = Math.min(count, Math.ceil(budget / costOf(i)));
        budget -= count * costOf(i);
        floor = logits[i];
      } else if (logits[i] < floor) kept[i] = 0;
    });
  };
  if (top_k) keepUntil(top_k, () => 1);
  if (top_p < 1) keepUntil(top_p * total(), (i) => weights[i]);
  weights.forEach((weight, i) => { if (!weight || weight < min_p) kept[i] = 0; });
  const sum = total();
  return {
    probabilities: weights.map((weight, i) => (kept[i] ? weight / sum : 0)),
    candidates: kept.reduce((a, b) => a + b),
  };
}

function tokenStrip(tag, describe) {
  return data.tokens.flatMap((token, place) => {
    const { amount, attributes } = describe(place);
    const chip = make(tag, visible(token.text), attributes, amount);
    chip.classList.add("token");
    if (token.part) chip.setAttribute("bytes", token.part);
    return token.text.endsWith("\n") ? [chip, make("br")] : [chip];
  });
}

function markSelected(elements, chosen) {
  const hadFocus = elements.includes(document.activeElement);
  for (const element of elements) {
    element.setAttribute("aria-selected", element === chosen);
    element.tabIndex = element === chosen ? 0 : -1;
  }
  if (hadFocus) chosen.focus();
}

function drawSelection() {
  const place = state.position, token = data.tokens[place], loss = data.losses[place - 1];
  const chips = [...byId("tokens").querySelectorAll(".token")];
  markSelected(chips, chips[place]);
  const part = token.part ? `, only the bytes ${data.labels[token.id]}` : "";
  const surprise = place === 0 ? "The first token is given, so it has no loss."
    : `The model gave it ${percent(Math.exp(-loss))}: a loss of ${loss.toFixed(3)}.`;
  byId("selection").textContent = `Position ${place}: ${quoted(place)} (id ${token.id}${part}). ${surprise}`;
}

function drawAttention() {
  if (!attention.length) return;
  const buttons = [...byId("heads").querySelectorAll(".head")];
  for (const button of buttons) {
    const row = attentionRow(+button.dataset.layer, +button.dataset.head, state.position);
    const canvas = button.firstChild, peak = Math.max(...row);
    canvas.width = row.length;
    const pen = canvas.getContext("2d");
    row.forEach((weight, key) => {
      pen.fillStyle = `rgb(66 120 230 / ${weight / peak})`;
      pen.fillRect(key, 0, 1, 1);
    });
  }
  markSelected(buttons, buttons.find(({ dataset }) =>
    +dataset.layer === state.layer && +dataset.head === state.head));
  const row = attentionRow(state.layer, state.head, state.position), peak = Math.max(...row);
  byId("head-name").textContent =
    `Layer ${data.attention[state.layer].block}, head ${state.head}: ${percent(peak)} on ${quoted(row.indexOf(peak))}`;
  byId("attended").replaceChildren(...tokenStrip("span", (key) => key < row.length
    ? { amount: row[key] / peak, attributes: { title: percent(row[key]), "data-weight": row[key] } }
    : { amount: 0, attributes: { class: "later" } }));
}

function candidateCell(id, title, amount = null) {
  const cell = make("td", data.labels[id], { title: `${data.labels[id]}  ${title}` }, amount);
  cell.classList.toggle("actual", id === data.tokens[state.position + 1]?.id);
  return cell;
}

function drawLens() {
  byId("lens").replaceChildren(...data.lens.map(({ ids, p }, layer) => {
    const row = make("tr");
    const chances = p[state.position];
    row.append(make("th", layer, { scope: "row" }),
      ...ids[state.position].map((id, i) => candidateCell(id, percent(chances[i]), chances[i])));
    return row;
  }));
}

function drawNext() {
  const options = { min_p: data.defaults.min_p };
  for (const input of byId("sliders").querySelectorAll("input")) {
    options[input.id] = +input.value;
    const isOff = input.id === "top_k" && input.value === "0";
    input.nextElementSibling.value = isOff ? "off" : input.value;
  }
  const next = data.next[state.position];
  const { probabilities, candidates } = nextTokenProbabilities(next, options);
  const shown = next.ids.slice(0, SHOWN_TOKENS);
  byId("next").replaceChildren(...shown.map((id, rank) => {
    const p = probabilities[rank];
    const row = make("tr", "", { "data-id": id, "data-p": p, class: p ? "" : "dropped" });
    const bar = make("td");
    bar.append(make("div", "", { class: "bar" }, p));
    row.append(candidateCell(id, `id ${id}`), bar, make("td", percent(p)));
    return row;
  }));
  const rest = 1 - probabilities.slice(0, shown.length).reduce((a, b) => a + b);
  byId("rest").textContent =
    `${candidates.toLocaleString("en")} of ${data.vocabulary.toLocaleString("en")} tokens can be drawn.`
    + (candidates > shown.length ? ` Those not shown hold ${percent(Math.max(0, rest))}.` : "");
}

function select(change) {
  const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
  Object.assign(state, change);
  state.position = clamp(state.position, T);
  state.layer = clamp(state.layer, attention.length);
  state.head = clamp(state.head, data.attention[state.layer]?.heads ?? 1);
  drawSelection();
  drawAttention();
  drawLens();
  drawNext();
}

function onKey(event) {
  if (event.target.matches("input") || event.altKey || event.ctrlKey || event.metaKey) return;
  const { position, layer, head } = state;
  const moves = event.target.matches(".head")
    ? { ArrowLeft: { head: head - 1 }, ArrowRight: { head: head + 1 },
        ArrowUp: { layer: layer - 1 }, ArrowDown: { layer: layer + 1 } }
    : { ArrowLeft: { position: position - 1 }, ArrowRight: { position: position + 1 },
        Home: { position: 0 }, End: { position: T - 1 } };
  if (event.key in moves) {
    event.preventDefault();
    select(moves[event.key]);
  }
}

function build() {
  document.title = `${data.title} · mingpt explain`;
  byId("title").textContent = data.title;
  const meanLoss = data.losses.reduce((a, b) => a + b, 0) / data.losses.length;
  byId("facts").textContent = `${data.parameters.toLocaleString("en")} parameters · ${T} tokens`
    + (T > 1 ? ` · mean loss ${meanLoss.toFixed(3)}` : "");

  const uniformLoss = Math.log(data.vocabulary);
  byId("tokens").append(...tokenStrip("button", (place) => ({
    amount: Math.min(1, (data.losses[place - 1] ?? 0) / uniformLoss),
    attributes: { role: "option", "data-position": place },
  })));
  byId("heads").append(...data.attention.map(({ block, heads }, layer) => {
    const row = make("div", "", { role: "row" });
    row.append(make("span", block, { role: "rowheader" }));
    for (let head = 0; head < heads; head++) {
      const name = `Layer ${block}, head ${head}`;
      const button = make("button", "", { class: "head", role: "gridcell", title: name,
        "aria-label": name, "data-layer": layer, "data-head": head });
      button.append(make("canvas", "", { height: 1 }));
      row.append(button);
    }
    return row;
  }));
  byId("attention-panel").hidden = !attention.length;
  byId("lens-panel").hidden = !data.lens.length;

  for (const input of byId("sliders").querySelectorAll("input")) {
    const value = data.defaults[input.id] ?? 0;
    input.max = Math.max(input.max, value);
    input.value = value;
    input.addEventListener("input", drawNext);
  }
  for (const button of document.querySelectorAll("button")) {
    const change = Object.fromEntries(Object.entries(button.dataset).map(([k, v]) => [k, +v]));
    button.addEventListener("click", () => select(change));
  }
  document.addEventListener("keydown", onKey);
  select({});
}

build();
