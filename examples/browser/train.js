import { InferenceSession, Tensor } from "./ort.webgpu.bundle.min.mjs";

const WIDTH = 600, HEIGHT = 300, DECADES = 5;
const [button, provider, status, grid, curve] = ["train", "provider", "status", "grid", "curve"].map((id) =>
  document.getElementById(id),
);

/** Yields each step's loss. Every output `N.next` is the next step's input `N`. */
async function* train({ steps, feeds }, executionProvider) {
  const start = await InferenceSession.create("start.onnx", { executionProviders: [executionProvider] });
  const inputs = { ...(await start.run({})) };
  await start.release();
  for (const [name, { type, data, dims }] of Object.entries(feeds)) inputs[name] = new Tensor(type, data, dims);

  const step = await InferenceSession.create("step.onnx", { executionProviders: [executionProvider] });
  try {
    for (let done = 0; done < steps; done++) {
      const outputs = await step.run(inputs);
      for (const name of step.inputNames) inputs[name] = outputs[`${name}.next`] ?? inputs[name];
      yield outputs.loss.data[0];
    }
  } finally {
    await step.release();
  }
}

const heightOf = (loss) => HEIGHT * Math.min(-Math.log10(loss) / DECADES, 1);

function draw(tag, attributes, text = "") {
  const element = grid.appendChild(document.createElementNS(grid.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
}

function drawAxes(steps) {
  grid.replaceChildren();
  for (let decade = 0; decade <= DECADES; decade++) {
    const y = heightOf(10 ** -decade);
    draw("line", { x1: 0, x2: WIDTH, y1: y, y2: y });
    draw("text", { x: -8, y: y + 4, "text-anchor": "end" }, (10 ** -decade).toFixed(decade));
  }
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    draw("text", { x: share * WIDTH, y: HEIGHT + 18, "text-anchor": "middle" }, Math.round(share * steps));
  }
}

button.onclick = async () => {
  button.disabled = true;
  status.value = "Loading";
  try {
    if (provider.value === "webgpu" && !(await navigator.gpu?.requestAdapter())) {
      throw new Error("this browser has no WebGPU adapter");
    }
    const task = await (await fetch("task.json")).json();
    const points = [];
    drawAxes(task.steps);
    for await (const loss of train(task, provider.value)) {
      points.push(`${(WIDTH * (points.length + 1)) / task.steps},${heightOf(loss)}`);
      curve.setAttribute("points", points.join(" "));
      status.value = `Step ${points.length} of ${task.steps}: loss ${loss.toPrecision(3)}`;
      await new Promise((resolve) => setTimeout(resolve)); // so that the browser can paint
    }
  } catch (error) {
    status.value = `Failed: ${error.message ?? error}`;
  }
  button.disabled = false;
};
button.disabled = false;
