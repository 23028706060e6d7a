import type { VNode } from "preact";
import type { GroupSummary } from "../../../index.ts";
import { stuckCountOf, type Tone } from "../condition.ts";
import { count, duration, plural, rate, sum } from "../format.ts";
import { latest, type Sample } from "../history.ts";
import { linkTo } from "../route.ts";
import { linkToParked, parkedIn } from "./parked.tsx";

/** A group that keeps up has a younger backlog, whose age would only flicker. */
const NOTABLE_AGE = 10_000;

function Tile(props: { label: string; value: string; note: string; tone?: Tone | false; href?: string }): VNode {
  const Tag = props.href ? "a" : "div";
  return (
    <Tag class={`card tile ${props.tone || ""}`} href={props.href}>
      <span class="label">{props.label}</span>
      <span class="value">{props.value}</span>
      <span class="note">{props.note}</span>
    </Tag>
  );
}

/** The totals of one group, or of several. */
export function Tiles({ groups, samples }: { groups: GroupSummary[]; samples: readonly Sample[] }): VNode {
  const only = groups.length === 1 ? groups[0]?.name : undefined;
  const reports = groups.flatMap((group) => group.reports);
  const rateOf = (measure: "handled" | "failed"): number | undefined => {
    // A total that left a group out would pass for a drop.
    const known = groups.flatMap(({ name }) => latest(samples, name, measure) ?? []);
    return known.length === groups.length ? sum(known, (each) => each) : undefined;
  };
  const failed = rateOf("failed");
  const running = sum(reports, (report) => report.running);
  const instances = sum(groups, (group) => group.instances);
  const stuck = sum(groups, stuckCountOf);
  const stuckAge = Math.max(0, ...groups.map((group) => group.stuckAge));
  const age = Math.max(0, ...groups.map((group) => group.age ?? 0));
  const parked = parkedIn(groups);
  const withDead = groups.filter(({ dead }) => dead > 0);
  return (
    <div class="tiles">
      <Tile
        label="Backlog"
        value={count(sum(groups, ({ backlog }) => backlog))}
        note={`${count(running)} running on ${plural(instances, "instance")}${age < NOTABLE_AGE ? "" : `; oldest ${duration(age)}`}`}
      />
      <Tile
        label="Handled per second"
        value={rate(rateOf("handled"))}
        note={failed === undefined ? "No reading" : failed ? `${rate(failed)} failed per second` : "No failures"}
      />
      <Tile
        label="Stuck keys"
        value={count(stuck)}
        note={stuck > 0 ? `Longest for ${duration(stuckAge)}` : "None reported"}
        tone={stuck > 0 && "warn"}
        href={linkTo("stuck", { group: only })}
      />
      <Tile
        label="Dead letters"
        value={count(sum(withDead, ({ dead }) => dead))}
        note={
          withDead.length === 0
            ? "Nothing to replay"
            : `In ${withDead.length > 1 ? plural(withDead.length, "group") : withDead[0]?.name}`
        }
        tone={withDead.length > 0 && "bad"}
        href={linkTo("dead", { group: only })}
      />
      <Tile
        label="Parked keys"
        value={count(parked.keys)}
        note={parked.keys > 0 ? `${plural(parked.events, "event")} behind` : "No key waits for a replay"}
        tone={parked.keys > 0 && "bad"}
        href={linkToParked(groups)}
      />
    </div>
  );
}
