import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { GroupSummary } from "../../../index.ts";
import { conditionOf, stuckCountOf } from "../condition.ts";
import { compact, count, rate } from "../format.ts";
import { latest, type Reading, type Sample, seriesOf } from "../history.ts";
import { Card, Empty, GroupLink, NoGroups, NumberCell, Pill, SearchBox, Trouble } from "../parts/basics.tsx";
import { linkToParked } from "../parts/parked.tsx";
import { COLOURS, type Line, Plot, Sparkline } from "../parts/plot.tsx";
import { Tiles } from "../parts/tiles.tsx";
import { linkTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";

const SPARKLINE_SAMPLES = 31;

/** One line for each of the groups that have peaked highest, in the order of their names. */
function linesOf(groups: GroupSummary[], samples: readonly Sample[], measure: keyof Reading): Line[] {
  return groups
    .map(({ name }, place) => {
      const values = seriesOf(samples, name, measure);
      return { label: name, values, place, peak: Math.max(0, ...values.map((value) => value ?? 0)) };
    })
    .sort((a, b) => b.peak - a.peak)
    .slice(0, COLOURS.length)
    .sort((a, b) => a.place - b.place)
    .map(({ label, values }, index) => ({ label, values, colour: COLOURS[index] as string }));
}

function GroupRow({ group, samples }: { group: GroupSummary; samples: readonly Sample[] }): VNode {
  const { name } = group;
  return (
    <tr>
      <td class="lead wraps">
        <GroupLink name={name} />
      </td>
      <td class="lead">
        <Pill {...conditionOf(group)} />
      </td>
      <NumberCell label="Backlog">
        <span class="trend">
          <Sparkline values={seriesOf(samples.slice(-SPARKLINE_SAMPLES), name, "backlog")} />
          <span>{count(group.backlog)}</span>
        </span>
      </NumberCell>
      <NumberCell label="Handled/s">{rate(latest(samples, name, "handled"))}</NumberCell>
      <NumberCell label="Instances">{count(group.instances)}</NumberCell>
      <NumberCell label="Stuck keys">
        <Trouble amount={stuckCountOf(group)} tone="warn" href={linkTo("stuck", { group: name })} />
      </NumberCell>
      <NumberCell label="Dead letters">
        <Trouble amount={group.dead} tone="bad" href={linkTo("dead", { group: name })} />
      </NumberCell>
      <NumberCell label="Parked keys">
        <Trouble amount={group.parked.keys} tone="bad" href={linkToParked([group])} />
        {group.parked.keys > 0 && <span class="muted"> · {compact(group.parked.events)} behind</span>}
      </NumberCell>
    </tr>
  );
}

function GroupTable({ groups, samples }: { groups: GroupSummary[]; samples: readonly Sample[] }): VNode {
  const [order, setOrder] = useState("Group");
  const measures: Record<string, (group: GroupSummary) => number> = {
    Backlog: (group) => group.backlog,
    "Handled/s": (group) => latest(samples, group.name, "handled") ?? 0,
    Instances: (group) => group.instances,
    "Stuck keys": stuckCountOf,
    "Dead letters": (group) => group.dead,
    "Parked keys": (group) => group.parked.keys,
  };
  const measure = measures[order];
  const column = (label: string, direction: "ascending" | "descending"): VNode => (
    <th
      key={label}
      class={label in measures ? "number" : undefined}
      aria-sort={label === order ? direction : undefined}
    >
      <button type="button" class="bare" onClick={() => setOrder(label)}>
        {label}
      </button>
    </th>
  );
  return (
    <table class="stacks groups">
      <thead>
        <tr>
          {column("Group", "ascending")}
          <th>State</th>
          {Object.keys(measures).map((label) => column(label, "descending"))}
        </tr>
      </thead>
      <tbody>
        {(measure ? groups.toSorted((a, b) => measure(b) - measure(a)) : groups).map((group) => (
          <GroupRow key={group.name} group={group} samples={samples} />
        ))}
      </tbody>
    </table>
  );
}

export function Overview({ state: { groups, at }, samples }: ViewProps): VNode {
  const [search, setSearch] = useState("");
  if (groups.length === 0) return <NoGroups />;
  const shown = groups.filter(({ name }) => name.toLowerCase().includes(search.trim().toLowerCase()));
  const scope = shown.length > COLOURS.length ? `, top ${COLOURS.length} groups` : "";
  const plot = (measure: keyof Reading) => ({ samples, lines: linesOf(shown, samples, measure) });
  return (
    <>
      <h1 class="unseen">Overview</h1>
      <Tiles groups={groups} samples={samples} now={at} />
      <div class="plots">
        <Plot title="Backlog" unit={`events${scope}`} format={count} {...plot("backlog")} />
        <Plot title="Throughput" unit={`handled per second${scope}`} format={rate} {...plot("handled")} />
      </div>
      <Card title="Groups" aside={<SearchBox label="Filter groups" value={search} onChange={setSearch} />}>
        {shown.length > 0 ? (
          <GroupTable groups={shown} samples={samples} />
        ) : (
          <Empty icon="search" title="No group matches" />
        )}
      </Card>
    </>
  );
}
