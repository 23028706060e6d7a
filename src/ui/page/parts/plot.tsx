import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { clock, compact } from "../format.ts";
import type { Sample } from "../history.ts";
import { Card } from "./basics.tsx";

const HEIGHT = 180;
const LEAST_SPAN = 60_000;

/** Each can be told from the others, and from both backgrounds. */
export const COLOURS = ["#5b6cf0", "#14a38b", "#e0912a", "#d9559b", "#35a4dc", "#8d9a2e"] as const;

export interface Line {
  label: string;
  colour: string;
  values: (number | null)[];
}

interface PlotProps {
  title: string;
  unit: string;
  samples: readonly Sample[];
  lines: Line[];
  format(value: number | null | undefined): string;
}

function optionsFor(host: HTMLElement, lines: Line[], onPoint: (index: number | undefined) => void): uPlot.Options {
  const style = getComputedStyle(host);
  const axis: uPlot.Axis = { stroke: () => style.color, font: `11px ${style.fontFamily}`, ticks: { show: false } };
  return {
    width: host.clientWidth,
    height: HEIGHT,
    ms: 1,
    padding: [10, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false } },
    hooks: { setCursor: [({ cursor }) => onPoint(cursor.idx ?? undefined)] },
    scales: {
      x: { range: ({ data: [times] }) => [Math.min(times[0] ?? 0, lastOf(times) - LEAST_SPAN), lastOf(times)] },
      y: { range: (_plot, _min, max) => [0, Math.max(5, (max ?? 0) * 1.1)] },
    },
    axes: [
      { ...axis, size: 26, space: 90, grid: { show: false }, values: (_plot, times) => times.map(clock) },
      { ...axis, size: 44, grid: { stroke: "#8890a026", width: 1 }, values: (_plot, values) => values.map(compact) },
    ],
    series: [
      {},
      ...lines.map(({ colour }) => ({
        stroke: colour,
        fill: lines.length > 2 ? undefined : `${colour}18`,
        width: 1.75,
        points: { show: false },
      })),
    ],
  };
}

function lastOf(times: ArrayLike<number>): number {
  return times[times.length - 1] ?? 0;
}

export function Plot({ title, unit, samples, lines, format }: PlotProps): VNode {
  const host = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | undefined>(undefined);
  const [pointed, setPointed] = useState<number | undefined>(undefined);
  const dataOf = (): uPlot.AlignedData => [samples.map(({ at }) => at), ...lines.map(({ values }) => values)];

  useEffect(() => {
    const element = host.current as HTMLDivElement;
    const created = new uPlot(optionsFor(element, lines, setPointed), dataOf(), element);
    const resizes = new ResizeObserver(() => created.setSize({ width: element.clientWidth, height: HEIGHT }));
    resizes.observe(element);
    plot.current = created;
    return () => {
      resizes.disconnect();
      created.destroy();
    };
  }, [lines.map(({ label, colour }) => label + colour).join()]);
  // `lines` is new at every render of the view, so this also redraws for a new theme.
  useEffect(() => plot.current?.setData(dataOf()), [lines]);

  return (
    <Card title={title} aside={<span class="muted">{pointed === undefined ? unit : clock(samples[pointed]?.at)}</span>}>
      <div class="plot" ref={host} role="img" aria-label={`${title} over time. The latest values follow.`} />
      <ul class="legend">
        {lines.map(({ label, colour, values }) => (
          <li key={label}>
            <i style={{ background: colour }} />
            <span>{label}</span>
            <b>{format(values.at(pointed ?? -1))}</b>
          </li>
        ))}
      </ul>
    </Card>
  );
}

/** The shape of the last values, from zero up. */
export function Sparkline({ values }: { values: (number | null)[] }): VNode {
  const top = values.reduce<number>((most, value) => Math.max(most, value ?? 0), 10);
  const steps = values.map((value, index) => {
    if (value === null) return "";
    const x = 90 - (values.length - 1 - index) * 3;
    return `${typeof values[index - 1] === "number" ? "L" : "M"}${x} ${(19 - (value / top) * 18).toFixed(1)}h0`;
  });
  return (
    <svg class="sparkline" viewBox="-1 0 92 20" aria-hidden="true">
      <path d={steps.join("")} />
    </svg>
  );
}
