import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import type { GroupSummary } from "../../../index.ts";
import { conditionOf, stuckCountOf } from "../condition.ts";
import { compact, count, duration, rate } from "../format.ts";
import { latest, type Reading, type Sample, seriesOf } from "../history.ts";
import { Card, Empty, GroupLink, NoGroups, NumberCell, Pill, SearchBox, Trouble } from "../parts/basics.tsx";
import { linkToParked } from "../parts/parked.tsx";
import { COLOURS, type Line, Plot, Sparkline } from "../parts/plot.tsx";
import { Tiles } from "../parts/tiles.tsx";
import { choosePlotted } from "../plotted.ts";
import { amendAddress, goTo, linkTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";

const SPARKLINE_SAMPLES = 31;

type Measure = (group: GroupSummary, samples: readonly Sample[]) => number;

/** The table's columns of figures, by their names in the address. */
const COLUMNS = new Map<string, [label: string, Measure]>([
  ["backlog", ["Backlog", (group) => group.backlog]],
  ["oldest", ["Oldest", (group) => group.age ?? Number.MAX_SAFE_INTEGER]],
  ["handled", ["Handled/s", (group, samples) => latest(samples, group.name, "handled") ?? 0]],
  ["instances", ["Instances", (group) => group.instances]],
  ["stuck", ["Stuck keys", stuckCountOf]],
  ["dead", ["Dead letters", (group) => group.dead]],
  ["parked", ["Parked keys", (group) => group.parked.keys]],
]);

function Oldest({ group: { backlog, age } }: { group: GroupSummary }): VNode {
  if (backlog === 0) return <span class="muted">–</span>;
  return age === undefined ? <span class="muted">unknown</span> : <span>{duration(age)}</span>;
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
      <NumberCell label="Oldest">
        <Oldest group={group} />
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

interface TableProps {
  groups: GroupSummary[];
  samples: readonly Sample[];
  /** Empty for the order of names. */
  sort: string;
  onSort(sort: string): void;
}

function GroupTable({ groups, samples, sort, onSort }: TableProps): VNode {
  const measure = COLUMNS.get(sort)?.[1];
  const column = (name: string, label: string): VNode => (
    <th key={name} class={name && "number"} aria-sort={name !== sort ? undefined : name ? "descending" : "ascending"}>
      <button type="button" class="bare" onClick={() => onSort(name)}>
        {label}
      </button>
    </th>
  );
  return (
    <table class="stacks groups">
      <thead>
        <tr>
          {column("", "Group")}
          <th>State</th>
          {[...COLUMNS].map(([name, [label]]) => column(name, label))}
        </tr>
      </thead>
      <tbody>
        {(measure ? groups.toSorted((a, b) => measure(b, samples) - measure(a, samples)) : groups).map((group) => (
          <GroupRow key={group.name} group={group} samples={samples} />
        ))}
      </tbody>
    </table>
  );
}

/** Both plots show the same groups, in the same colours. */
function Plots({ groups, samples }: { groups: GroupSummary[]; samples: readonly Sample[] }): VNode {
  const plotted = useRef<(string | undefined)[]>(COLOURS.map(() => undefined));
  plotted.current = choosePlotted(
    groups.map(({ name }) => name),
    samples,
    plotted.current,
  );
  const linesOf = (measure: keyof Reading): Line[] =>
    COLOURS.flatMap((colour, place) => {
      const label = plotted.current[place];
      return label === undefined ? [] : { label, colour, values: seriesOf(samples, label, measure) };
    });
  const scope = groups.length > COLOURS.length ? `, ${COLOURS.length} of ${count(groups.length)} groups` : "";
  return (
    <div class="plots">
      <Plot title="Backlog" unit={`events${scope}`} format={count} samples={samples} lines={linesOf("backlog")} />
      <Plot
        title="Throughput"
        unit={`handled per second${scope}`}
        format={rate}
        samples={samples}
        lines={linesOf("handled")}
      />
    </div>
  );
}

export function Overview({ state: { groups }, samples, params }: ViewProps): VNode {
  if (groups.length === 0) return <NoGroups />;
  const { search = "" } = params;
  const sort = params.sort && COLUMNS.has(params.sort) ? params.sort : "";
  const shown = groups.filter(({ name }) => name.toLowerCase().includes(search.trim().toLowerCase()));
  const onSort = (sort: string): void => goTo("overview", { search, sort });
  const controls = (
    <span class="actions choosers">
      <SearchBox
        label="Filter groups"
        value={search}
        onChange={(search) => amendAddress("overview", { search, sort })}
      />
      <select
        class="sorter"
        aria-label="Sort groups"
        value={sort}
        onChange={(event) => onSort(event.currentTarget.value)}
      >
        <option value="">By name</option>
        {[...COLUMNS].map(([name, [label]]) => (
          <option key={name} value={name}>
            By {label.toLowerCase()}
          </option>
        ))}
      </select>
    </span>
  );
  return (
    <>
      <h1 class="unseen">Overview</h1>
      <Tiles groups={groups} samples={samples} />
      <Plots groups={shown} samples={samples} />
      <Card title="Groups" aside={controls}>
        {shown.length > 0 ? (
          <GroupTable groups={shown} samples={samples} sort={sort} onSort={onSort} />
        ) : (
          <Empty icon="search" title="No group matches" />
        )}
      </Card>
    </>
  );
}
