const AXIS_HEIGHT = 20;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const formats = { records: formatCount, bytes: formatBytes };
const repaints = [];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const getPointTime = (point) => data.start + point * data.step * 1000;
const getColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function formatBytes(count) {
  const power = clamp(Math.floor(Math.log2(count) / 10), 0, 4);
  return `${+(count / 1024 ** power).toFixed(power === 1 ? 1 : 2)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function describeTime(point, points) {
  const seconds = points * data.step;
  return formatTime(getPointTime(point)) + (seconds > 1 ? `, busiest of ${formatCount(seconds)} s` : "");
}

// Control characters are escaped: they would be invisible, or reverse the text direction.
const escapeControlCharacters = (key) => key.replace(/[\p{Cc}\p{Cf}]/gu, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

function clearCanvas(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

function drawLabel(context, text, x, y, align, colorName = "muted") {
  context.fillStyle = getColor(colorName);
  context.textAlign = align;
  context.fillText(text, x, y);
}

function drawTimeAxis(context, [from, to], left, right, y) {
  const start = getPointTime(from), span = getPointTime(to) - start, least = (span / 1000) * (85 / (right - left));
  const tick = 1000 * (TICK_SECONDS.find((seconds) => seconds >= least) ?? Math.ceil(least / 86400) * 86400);
  for (let time = Math.ceil(start / tick) * tick; time < start + span; time += tick) {
    const x = left + ((time - start) / span) * (right - left), text = formatTime(time);
    const isDate = time % 86400000 === 0;
    context.fillStyle = getColor("muted");
    context.fillRect(Math.round(x), y, 1, 4);
    if (x < right - 24) drawLabel(context, isDate ? text.slice(5, 10) : text.slice(11, tick < 60000 ? 19 : 16), x, y + 12, "center");
  }
}

function addHeatMap(canvas) {
  const left = 140, rowHeight = clamp(Math.floor(600 / data.heat.length), 1, 22), gap = rowHeight > 8 ? 2 : 0;
  const height = rowHeight * data.heat.length, columns = data.points / data.heatStride;
  const edge = (column) => Math.round(left + (Math.min(column, columns) / columns) * (canvas.clientWidth - left));
  canvas.style.height = `${height + AXIS_HEIGHT}px`;

  function paint() {
    const context = clearCanvas(canvas), calm = getColor("accent"), hot = getColor("bad");
    data.heat.forEach(({ id, use }, row) => {
      const y = row * rowHeight;
      if (row % Math.ceil(14 / rowHeight) === 0) drawLabel(context, id, 0, y + Math.max((rowHeight - gap) / 2, 6), "left");
      context.fillStyle = calm;
      use.forEach((percent, column) => {
        context.globalAlpha = percent && 0.12 + (0.88 * Math.min(percent, 90)) / 90;
        context.fillRect(edge(column), y, edge(column + 1) - edge(column), rowHeight - gap);
      });
      context.globalAlpha = 1;
    });
    // Hot cells go on top and are never too small to see.
    context.fillStyle = hot;
    data.heat.forEach(({ use }, row) => use.forEach((percent, column) => {
      const width = Math.max(edge(column + 1) - edge(column), 3), x = Math.min(edge(column), canvas.clientWidth - width);
      if (percent >= 90) context.fillRect(x, row * rowHeight, width, Math.max(rowHeight - gap, 3));
    }));
    drawTimeAxis(context, [0, data.points], left, canvas.clientWidth, height + 2);
  }

  const rowAt = (event) => data.heat[Math.floor(event.offsetY / rowHeight)];
  canvas.onpointermove = (event) => {
    const column = Math.floor(((event.offsetX - left) / (canvas.clientWidth - left)) * columns), row = rowAt(event);
    if (row?.use[column] === undefined) return hideTooltip();
    showTooltip(event, [row.id, describeTime(column * data.heatStride, data.heatStride), `${row.use[column]}% of the nearer limit`]);
  };
  canvas.onpointerleave = hideTooltip;
  canvas.onclick = (event) => document.getElementById(rowAt(event)?.id)?.scrollIntoView();
  repaints.push(paint);
  paint();
}

// One measure of one shard. `zoom` holds the range of points that the shard's two charts share.
function addChart(canvas, values, zoom) {
  const measure = canvas.dataset.measure, limit = data.limits[measure], left = 58, top = 14;
  const width = () => canvas.clientWidth - left;
  const pointAt = (x) => clamp(Math.floor(zoom.from + ((x - left) / width()) * (zoom.to - zoom.from)), zoom.from, zoom.to - 1);
  const edge = (point) => Math.round(left + ((point - zoom.from) / (zoom.to - zoom.from)) * width());
  let dragFrom = null;

  function paint(shaded) {
    const context = clearCanvas(canvas), bottom = canvas.clientHeight - AXIS_HEIGHT;
    const shown = values.slice(zoom.from, zoom.to), highest = Math.max(limit, ...shown);
    const y = (value) => Math.round(bottom - (value / highest) * (bottom - top));
    const tick = (limit / 2) * 2 ** Math.max(Math.ceil(Math.log2(highest / limit / 2)), 0);
    for (let value = 0; value <= highest; value += tick) {
      drawLabel(context, formats[measure](value), left - 6, y(value), "right");
      context.fillStyle = getColor("line");
      context.fillRect(left, y(value), width(), 1);
    }
    for (const hot of [false, true]) {
      context.fillStyle = getColor(hot ? "bad" : "accent");
      shown.forEach((value, at) => {
        if (!value || value >= 0.9 * limit !== hot) return;
        const x = edge(zoom.from + at), across = edge(zoom.from + at + 1) - x, tall = Math.max(bottom - y(value), 1);
        const thick = Math.max(across - (across > 5), hot ? 2 : 1);
        context.fillRect(Math.min(x, canvas.clientWidth - thick), bottom - tall, thick, tall);
      });
    }
    context.fillStyle = getColor("ink");
    for (let x = left; x < canvas.clientWidth; x += 8) context.fillRect(x, y(limit), 4, 1);
    drawLabel(context, "limit", canvas.clientWidth, y(limit) - 7, "right", "ink");
    drawTimeAxis(context, [zoom.from, zoom.to], left, canvas.clientWidth, bottom);
    if (!shaded) return;
    context.globalAlpha = 0.2;
    context.fillRect(edge(shaded[0]), top, Math.max(edge(shaded[1]) - edge(shaded[0]), 1), bottom - top);
  }

  const between = (one, other) => [pointAt(Math.min(one, other)), pointAt(Math.max(one, other)) + 1];
  canvas.onpointerdown = (event) => {
    dragFrom = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    // Where several points share a pixel, choose the highest one near the pointer.
    const reach = zoom.to - zoom.from > width() / 4 ? 2 : 0;
    const [from, to] = between(event.offsetX - reach, event.offsetX + reach);
    const value = Math.max(...values.slice(from, to)), point = values.indexOf(value, from);
    const use = `${Math.floor((100 * value) / limit)}% of the limit`;
    showTooltip(event, [describeTime(point, 1), `${formatCount(value)} ${measure}/s, ${use}`]);
    paint(dragFrom === null ? [point, point + 1] : between(dragFrom, event.offsetX));
  };
  canvas.onpointerup = (event) => {
    if (dragFrom !== null && Math.abs(event.offsetX - dragFrom) > 4) zoom.set(...between(dragFrom, event.offsetX));
    dragFrom = null;
  };
  canvas.onpointerleave = () => {
    hideTooltip();
    paint();
  };
  canvas.ondblclick = () => zoom.set(0, data.points);
  return () => paint();
}

function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function drawBars(container, shard, hotOnly) {
  const measure = container.dataset.measure, keys = shard[`${hotOnly ? "hot_" : ""}keys_by_${measure}`];
  const valueOf = ([, records, bytes]) => ({ records, bytes })[measure];
  container.replaceChildren(...keys.flatMap((key) => {
    const name = escapeControlCharacters(shard.names[key[0]]);
    return [
      createElement("code", { textContent: name, title: name }),
      createElement("i", { style: `width: ${(100 * valueOf(key)) / valueOf(keys[0])}%` }),
      createElement("span", { className: "number", textContent: formats[measure](valueOf(key)) }),
    ];
  }));
  if (!keys.length) container.append(createElement("span", { className: "muted", textContent: "No keys" }));
}

function addShard(section, shard) {
  section.append(document.getElementById("charts").content.cloneNode(true));
  const reset = section.querySelector(".reset"), hotOnly = section.querySelector("input");
  const zoom = {
    from: 0,
    to: data.points,
    set(from, to) {
      Object.assign(zoom, { from, to });
      reset.hidden = to - from === data.points;
      paint();
    },
  };
  const charts = [...section.querySelectorAll("canvas")].map((each) => addChart(each, shard[each.dataset.measure], zoom));
  // Only near the screen: a thousand painted canvases would take gigabytes.
  let near = false;
  const paint = () => near && charts.forEach((each) => each());
  new IntersectionObserver((entries) => {
    near = entries.at(-1).isIntersecting;
    if (near) paint();
    else section.querySelectorAll("canvas").forEach((canvas) => (canvas.width = 0));
  }, { rootMargin: "3000px" }).observe(section);
  repaints.push(paint);
  reset.onclick = () => zoom.set(0, data.points);
  hotOnly.parentElement.hidden = !shard.hot_keys_by_records.length;
  hotOnly.onchange = () => section.querySelectorAll(".bars").forEach((bars) => drawBars(bars, shard, hotOnly.checked));
  hotOnly.onchange();
}

if (data.heat.length) addHeatMap(document.querySelector("#heat canvas"));
document.querySelectorAll(".shard").forEach((section, at) => addShard(section, data.shards[at]));
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => repaints.forEach((paint) => paint());
