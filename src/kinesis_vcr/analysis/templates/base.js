const data = JSON.parse(document.getElementById("data").textContent);
const tooltip = document.getElementById("tooltip");

function showTooltip(event, lines) {
  tooltip.textContent = lines.join("\n");
  tooltip.hidden = false;
  const left = event.clientX + 14, top = event.clientY + 14;
  tooltip.style.left = `${Math.max(Math.min(left, innerWidth - tooltip.offsetWidth - 20), 0)}px`;
  tooltip.style.top = `${top + tooltip.offsetHeight > innerHeight ? top - tooltip.offsetHeight - 28 : top}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
}

const formatCount = (count) => Math.round(count).toLocaleString("en-US");
const formatTime = (ms) => new Date(ms).toISOString().slice(0, 19).replace("T", " ");
