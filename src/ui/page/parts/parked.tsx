import type { VNode } from "preact";
import type { GroupSummary } from "../../../index.ts";
import { parkedKeys, sum } from "../format.ts";
import { linkTo } from "../route.ts";
import { Notice } from "./basics.tsx";

export function parkedIn(groups: GroupSummary[]): GroupSummary["parked"] {
  return { keys: sum(groups, ({ parked }) => parked.keys), events: sum(groups, ({ parked }) => parked.events) };
}

/** Leads to the letters that park keys, in the one of these groups where the most waits. */
export function linkToParked(groups: GroupSummary[]): string {
  const [worst] = groups.toSorted((a, b) => b.parked.events - a.parked.events || b.parked.keys - a.parked.keys);
  return linkTo("dead", { group: worst?.name, parked: "true" });
}

export function ParkedNotice({ groups }: { groups: GroupSummary[] }): VNode | null {
  const affected = groups.filter(({ parked }) => parked.keys > 0);
  if (affected.length === 0) return null;
  return (
    <Notice tone="bad">
      <strong>{parkedKeys(parkedIn(affected))}.</strong> A parked key runs nothing until its dead letter is replayed or
      dropped. See the letters of{" "}
      {affected.map((group, index) => (
        <span key={group.name}>
          {index > 0 && ", "}
          <a href={linkToParked([group])}>{group.name}</a>
        </span>
      ))}
      .
    </Notice>
  );
}
