// The rate at which a counter grows, over the last minute.

import { count, element } from "./dom.js";

const SECONDS = 60;
const SMOOTHING = 2; // Polls. Tokens are counted in bursts.

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const rounded = (rate) => (rate > 0 && rate < 100 ? rate.toFixed(1) : count(rate));

/** Gives a function that takes each reading of the counter, or null while there is none. */
export function ratePlot(container) {
  let readings = [];
  let points = [];

  return (total) => {
    if (total === null) {
      readings = [];
      container.replaceChildren(element("p", element("span.figure", "–")), shape("svg", {}));
      return;
    }
    const now = performance.now() / 1000;
    if (total < readings.at(-1)?.total) readings = []; // The scheduler has restarted.
    readings = [...readings.slice(-SMOOTHING), { now, total }];
    const rate = (total - readings[0].total) / (now - readings[0].now) || 0;
    points = [...points.filter((point) => point.now > now - SECONDS), { now, rate }];

    const peak = Math.max(...points.map((point) => point.rate));
    const x = (point) => SECONDS - (now - point.now);
    const trace = points.map((point) => `${x(point)},${1 - point.rate / (peak * 1.05 || 1)}`).join(" ");
    const picture = shape("svg", { viewBox: `0 0 ${SECONDS} 1`, preserveAspectRatio: "none", "aria-hidden": true });
    picture.append(
      shape("polygon", { class: "area", points: `${x(points[0])},1 ${trace} ${SECONDS},1` }),
      shape("polyline", { class: "trace", points: trace }),
    );
    container.replaceChildren(
      element("p", element("span.figure", rounded(rate)), element("span.note", "tokens/s")),
      picture,
      element("p.spread.note", element("span", "last minute"), element("span", `peak ${rounded(peak)}`)),
    );
  };
}
