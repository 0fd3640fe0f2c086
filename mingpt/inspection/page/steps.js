// A run's loss curves, and the slider over its training steps.
const chosenStep = () => data.steps[byId("step").value];

function shape(tag, attributes, text = "") {
  const element = document.createElementNS(byId("curves").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// From a step and a loss to pixels.
function curveScales() {
  const points = [...data.curves.train, ...data.curves.val], losses = points.map(([, loss]) => loss);
  const { clientWidth: width, clientHeight: height } = byId("curves");
  const last = Math.max(1, ...data.steps, ...points.map(([step]) => step));
  const [low, high] = losses.length ? [Math.min(...losses), Math.max(...losses)] : [0, 1];
  return {
    last, low, high, height,
    x: (step) => 40 + ((width - 48) * step) / last,
    y: (loss) => 8 + ((height - 34) * (high - loss)) / (high - low || 1),
  };
}

function drawSteps() {
  if (data.steps.length < 2) return;
  const { last, low, high, height, x, y } = curveScales(), { step, sample } = state.reading;
  const upright = (at, top, kind) =>
    shape("line", { x1: x(at), x2: x(at), y1: top, y2: height - 18, class: kind });
  byId("curves").replaceChildren(
    ...[low, (low + high) / 2, high].flatMap((loss) => [
      shape("line", { x1: x(0), x2: x(last), y1: y(loss), y2: y(loss) }),
      shape("text", { x: x(0) - 6, y: y(loss) + 4, "text-anchor": "end" }, loss.toFixed(2)),
    ]),
    ...data.steps.map((at) => upright(at, height - 24, "tick")),
    shape("text", { x: x(0), y: height - 4 }, "0"),
    shape("text", { x: x(last), y: height - 4, "text-anchor": "end" }, `step ${count(last)}`),
    ...Object.entries(data.curves).map(([side, points]) =>
      shape("polyline", { class: side, points: points.map(([at, loss]) => [x(at), y(loss)]).join(" ") })),
    upright(step, 0, "now"));

  const names = { train: "training", val: "validation" };
  byId("step-losses").replaceChildren(...Object.keys(names).flatMap((side) => {
    const [at, loss] = nearest(data.curves[side], ([logged]) => Math.abs(logged - step)) ?? [];
    const when = at === step ? "" : ` at step ${count(at ?? 0)}`;
    return loss === undefined ? [] : [make("span", `${names[side]} ${loss.toFixed(3)}${when}`, { class: side })];
  }));
  byId("step").nextElementSibling.value = count(step);
  byId("step").setAttribute("aria-valuetext", `step ${step}`);
  byId("sample").textContent = sample;
}

const nearest = (items, distance) => items.toSorted((a, b) => distance(a) - distance(b))[0];

function onStepChosen() {
  if (data.live) ask({ step: chosenStep() });
  else show(data.readings.find(({ step }) => step === chosenStep()));
}

function buildSteps() {
  const slider = byId("step");
  byId("steps-panel").hidden = data.steps.length < 2;
  slider.max = data.steps.length - 1;
  slider.value = data.steps.indexOf(state.reading.step);
  slider.addEventListener("input", onStepChosen);
  byId("curves").addEventListener("click", (event) => {
    const { x } = curveScales(), clicked = event.clientX - byId("curves").getBoundingClientRect().left;
    slider.value = data.steps.indexOf(nearest(data.steps, (step) => Math.abs(x(step) - clicked)));
    onStepChosen();
  });
}
