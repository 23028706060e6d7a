import type { VNode } from "preact";
import type { InstanceReport } from "../../../index.ts";
import { shortId } from "../../words.ts";
import { conditionOf } from "../condition.ts";
import { count, rate } from "../format.ts";
import { seriesOf } from "../history.ts";
import { Card, Empty, Heading, NoSuchGroup, Pill } from "../parts/basics.tsx";
import { ParkedNotice } from "../parts/parked.tsx";
import { COLOURS, Plot } from "../parts/plot.tsx";
import { StuckTable } from "../parts/stuck-table.tsx";
import { Tiles } from "../parts/tiles.tsx";
import { linkTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";

const COUNTS = { Running: "running", Waiting: "waiting", Handled: "handled", Failed: "failed" } as const;
const FAILURE_COLOUR = "#e5534b";

function InstanceRow({ report }: { report: InstanceReport }): VNode {
  return (
    <tr>
      <td class="lead wraps">
        <span class="name">{report.service}</span>{" "}
        {report.breaker === "open" && <Pill tone="bad" label="Breaker open" />}
        <small>
          {report.host} · pid {report.pid} · {shortId(report.id)}
        </small>
      </td>
      <td class="lead wide">
        {report.partitions.length === 0 ? (
          <span class="muted">{report.idle ? "Idle: no partitions" : "No partitions"}</span>
        ) : (
          <ul class="partitions" aria-label="Partitions">
            {report.partitions.map((partition) => (
              <li key={partition}>{partition}</li>
            ))}
          </ul>
        )}
      </td>
      {Object.entries(COUNTS).map(([label, field]) => (
        <td key={label} class="number" data-label={label}>
          {count(report[field])}
        </td>
      ))}
    </tr>
  );
}

function Instances({ reports, instances }: { reports: InstanceReport[]; instances: number }): VNode {
  if (instances === 0) {
    return (
      <Empty icon="alert" tone="warn" title="No instance is consuming">
        Events collect until one starts.
      </Empty>
    );
  }
  return (
    <>
      <table class="stacks">
        <thead>
          <tr>
            <th>Instance</th>
            <th>Partitions</th>
            {Object.keys(COUNTS).map((label) => (
              <th key={label} class="number">
                {label}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {reports
            .toSorted((a, b) => a.id.localeCompare(b.id))
            .map((report) => (
              <InstanceRow key={report.id} report={report} />
            ))}
        </tbody>
      </table>
      {instances > reports.length && <footer>{count(instances - reports.length)} more yet to report.</footer>}
    </>
  );
}

export function Group({ state, samples, params: { name = "" } }: ViewProps): VNode {
  const group = state.groups.find((each) => each.name === name);
  if (!group) return <NoSuchGroup name={name} />;
  const bindings = group.bindings.map((pattern) => (
    <a key={pattern} class="chip" href={linkTo("tail", { pattern })} title="Tail these events">
      <code>{pattern}</code>
    </a>
  ));
  const backlog = [{ label: "Not settled", colour: COLOURS[0], values: seriesOf(samples, name, "backlog") }];
  const throughput = [
    { label: "Handled", colour: COLOURS[1], values: seriesOf(samples, name, "handled") },
    { label: "Failed attempts", colour: FAILURE_COLOUR, values: seriesOf(samples, name, "failed") },
  ];
  return (
    <>
      <Heading title={name} about={bindings.length > 0 ? <>Hears {bindings}</> : "Bound to no type."}>
        <Pill {...conditionOf(group)} />
      </Heading>
      <ParkedNotice groups={[group]} />
      <Tiles groups={[group]} samples={samples} />
      <div class="plots">
        <Plot title="Backlog" unit="events" samples={samples} lines={backlog} format={count} />
        <Plot title="Throughput" unit="per second" samples={samples} lines={throughput} format={rate} />
      </div>
      <Card title="Instances">
        <Instances reports={group.reports} instances={group.instances} />
      </Card>
      <Card title="Stuck keys">
        <StuckTable groups={[group]} />
      </Card>
    </>
  );
}
