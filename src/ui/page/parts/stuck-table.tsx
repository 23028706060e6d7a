import type { VNode } from "preact";
import type { GroupSummary, StuckKey } from "../../../index.ts";
import { instanceLabel } from "../../words.ts";
import { stuckCountOf } from "../condition.ts";
import { count, duration, plural, sum } from "../format.ts";
import { Empty, GroupLink, NumberCell, Pill } from "./basics.tsx";
import { KeyLink } from "./event-details.tsx";

const MOST_ROWS = 200;

const LABELS: Record<StuckKey["state"], string> = {
  retrying: "Retrying",
  "waiting-for-version": "Waiting for a version",
  running: "Slow handler",
};

function Cause({ stuck, now }: { stuck: StuckKey; now: number }): VNode {
  if (stuck.state === "waiting-for-version") {
    return (
      <>
        Version {stuck.missingVersion} has not arrived<small>Version {stuck.version} is held until it does</small>
      </>
    );
  }
  if (stuck.state === "running") {
    return (
      <>
        The handler has not returned<small>{stuck.error ? `Before that: ${stuck.error}` : "First attempt"}</small>
      </>
    );
  }
  const wait = Date.parse(stuck.nextTry ?? "") - now;
  return (
    <>
      {stuck.error}
      <small>
        {plural(stuck.attempts, "failed attempt")}; the next is {wait >= 500 ? `in ${duration(wait)}` : "due"}
      </small>
    </>
  );
}

export function StuckTable({ groups }: { groups: GroupSummary[] }): VNode {
  const rows = groups
    .flatMap(({ name, at, reports }) =>
      reports.flatMap((report) => report.stuck.map((stuck) => ({ name, report, stuck, now: Date.parse(at) }))),
    )
    .sort((a, b) => Date.parse(a.stuck.since) - Date.parse(b.stuck.since))
    .slice(0, MOST_ROWS);
  const total = sum(groups, stuckCountOf);
  if (rows.length === 0) {
    const isParked = groups.some(({ parked }) => parked.keys > 0);
    return (
      <Empty icon="check" tone={isParked ? "plain" : "good"} title={`No ${isParked ? "other " : ""}key is stuck`}>
        A key is listed while it retries, waits for a missing version, or has a handler running for over ten seconds.
      </Empty>
    );
  }
  return (
    <>
      <table class="stacks stuck">
        <thead>
          <tr>
            <th>Key</th>
            <th>{groups.length > 1 ? "Group and instance" : "Instance"}</th>
            <th>State</th>
            <th>Why</th>
            <th class="number">For</th>
            <th class="number">Events behind</th>
          </tr>
        </thead>
        <tbody>
          {rows.map(({ name, report, stuck, now }) => (
            <tr key={`${name} ${report.id} ${stuck.eventId}`}>
              <td class="lead wraps">
                <KeyLink value={stuck.key} />
                <small title={`Event ${stuck.eventId}`}>{stuck.type}</small>
              </td>
              <td class="lead wraps">
                {groups.length > 1 && <GroupLink name={name} />}
                <small>{instanceLabel(report)}</small>
              </td>
              <td>
                <Pill tone="warn" label={LABELS[stuck.state]} />
              </td>
              <td class="lead wraps wide">
                <Cause stuck={stuck} now={now} />
              </td>
              <td class="number" data-label="For" title={stuck.since}>
                {duration(now - Date.parse(stuck.since))}
              </td>
              <NumberCell label="Events behind">{count(stuck.behind)}</NumberCell>
            </tr>
          ))}
        </tbody>
      </table>
      {total > rows.length && (
        <footer>
          Showing {count(rows.length)} of {count(total)}. Each instance reports those that have been stuck longest.
        </footer>
      )}
    </>
  );
}
