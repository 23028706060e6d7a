import { latest, type Sample, seriesOf } from "./history.ts";

const GROWTH_TIME = 60_000;
/** A group that keeps up has a few events on their way, which should not win it a place. */
const NOTABLE_BACKLOG = 10;

/**
 * The groups to plot: those whose backlogs have grown most in the last minute, then those furthest behind, then the
 * busiest. The result has a place for each colour, and a group keeps the one that it has in `before`.
 */
export function choosePlotted(
  groups: readonly string[],
  samples: readonly Sample[],
  before: readonly (string | undefined)[],
): (string | undefined)[] {
  const recent = samples.filter(({ at }) => at >= (samples.at(-1)?.at ?? 0) - GROWTH_TIME);
  const notable = (amount: number): number => (amount < NOTABLE_BACKLOG ? 0 : amount);
  const ranked = groups.map((name) => {
    const backlogs = seriesOf(recent, name, "backlog").filter((value) => value !== null);
    const backlog = backlogs.at(-1) ?? 0;
    const growth = backlog - (backlogs[0] ?? 0);
    return { name, growth: notable(growth), backlog: notable(backlog), rate: latest(recent, name, "handled") ?? 0 };
  });
  ranked.sort((a, b) => b.growth - a.growth || b.backlog - a.backlog || b.rate - a.rate);
  const chosen = ranked.slice(0, before.length).map(({ name }) => name);
  const newcomers = groups.filter((name) => chosen.includes(name) && !before.includes(name));
  return before.map((name) => (name !== undefined && chosen.includes(name) ? name : newcomers.shift()));
}
