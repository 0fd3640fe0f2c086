// What all panels share. `state.reading` is one model's numbers on one text: see reading.py.
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const state = { reading: null, position: 0, layer: 0, head: 0 };

// The user's text only ever enters the page as text. `amount` is the strength of a colour.
function make(tag, text = "", attributes = {}, amount = null) {
  const element = document.createElement(tag);
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (amount !== null) element.style.setProperty("--amount", amount.toFixed(4));
  return element;
}

function holding(parent, ...children) {
  parent.append(...children);
  return parent;
}

const count = (number) => number.toLocaleString("en");
const percent = (p) => (p > 0 && p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function visible(text) {
  const spelled = text.replace(/[\0-\x1f\x7f]/g, (c) =>
    c === "\n" ? "↵" : c === "\x7f" ? "␡" : String.fromCharCode(0x2400 + c.charCodeAt(0)));
  return spelled.trim() ? spelled : spelled.replace(/./g, "␣");
}

// The two marks around the token keep right-to-left text from reordering its sentence.
const quote = (text) => `“\u2068${text}\u2069”`;
const quoted = (place) => quote(visible(state.reading.tokens[place].text).replaceAll(" ", "␣"));

const decodedArrays = new Map();

function decoded(base64, Type) {
  if (!decodedArrays.has(base64)) {
    const text = atob(base64), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    decodedArrays.set(base64, new Type(bytes.buffer));
  }
  return decodedArrays.get(base64);
}

// Row `position` of a [T, width] array of floats.
function rowOf(base64, position) {
  const numbers = decoded(base64, Float32Array);
  const width = numbers.length / state.reading.tokens.length;
  return Array.from(numbers.subarray(position * width, (position + 1) * width));
}

// Each head is stored as a triangle: query 0 has one weight, query 1 has two, and so on.
function attentionRow(layer, head, query) {
  const T = state.reading.tokens.length;
  const start = (head * T * (T + 1)) / 2 + (query * (query + 1)) / 2;
  const fractions = decoded(state.reading.attention[layer].weights, Uint16Array);
  return Array.from(fractions.subarray(start, start + query + 1), (fraction) => fraction / 65535);
}

const headName = (layer, head) => `${state.reading.attention[layer].block}.${head}`;
