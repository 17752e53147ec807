// Shows a node's latest report on it. ComfyUI's own progress text is removed as soon as the queue ends.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const HEIGHT = 80;
const boxes = new WeakMap();

// The id of a node in a subgraph is a path, such as "12:5".
function nodeAt(id) {
  const root = { subgraph: app.rootGraph ?? app.graph };
  return String(id).split(":").reduce((outer, part) => outer?.subgraph?.getNodeById(part), root);
}

function boxOn(node) {
  if (!boxes.has(node)) {
    const box = document.createElement("div");
    box.style.cssText = "font: 12px sans-serif; color: var(--input-text); overflow-y: auto";
    node.addDOMWidget("report", "report", box, { serialize: false, getMinHeight: () => HEIGHT }).serialize = false;
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    boxes.set(node, box);
  }
  return boxes.get(node);
}

app.registerExtension({
  name: "fastguide.report",
  setup() {
    api.addEventListener("fastguide.report", ({ detail }) => {
      const node = nodeAt(detail.node);
      if (node?.type.startsWith("Fastguide")) boxOn(node).textContent = detail.text;
    });
  },
});
