import { type StoredGroup, storedGroupFields } from "../../../kit/group-rules.ts";
import { aCount, aFlag, among, aNumber, aString, listOf, objectWith, optional } from "../../../support/shapes.ts";
import type { Versioned } from "./record-queue.ts";

export const FORMAT = 1;
export const LAYOUT_KEY = "layout";
export const STARTS_KEY = "starts";

export interface GroupRecord extends StoredGroup {
  readonly bindings: readonly string[];
  /** Its first declaration has not ended, so a queue that it lacks was never there. */
  readonly unfinished?: boolean | undefined;
}

/** All that AMQP cannot list. */
export interface Layout extends Versioned {
  readonly format: number;
  /** Changes only if the broker loses the record. */
  readonly id: string;
  readonly partitions: number;
  readonly groups: readonly GroupRecord[];
  /** The names of groups that were deleted, and not created again. */
  readonly deletedNames?: readonly string[];
  /** That of the highest delay level. */
  readonly longestWait?: number;
  readonly maxUnacked?: number | undefined;
  /** Whether groups' queues get `x-consumer-disconnected-timeout`. Not in a namespace of 0.1.0, which could not declare them again. */
  readonly quickFailover?: boolean;
}

const aGroup = objectWith<GroupRecord>({
  ...storedGroupFields,
  bindings: listOf(aString),
  unfinished: optional(aFlag),
});

export const aLayout = objectWith<Layout>({
  version: aCount,
  format: among(FORMAT),
  id: aString,
  partitions: aCount,
  groups: listOf(aGroup),
  deletedNames: optional(listOf(aString)),
  longestWait: optional(aNumber),
  maxUnacked: optional(aCount),
  quickFailover: optional(aFlag),
});

export function findGroup({ groups }: Layout, name: string): GroupRecord | undefined {
  return groups.find((group) => group.name === name && !group.deleted);
}

/** An incarnation is the layout's id and version at the group's creation. Those of a layout that was lost have no order. */
export function isEarlier(incarnation: string, than: string): boolean {
  const [[id, version], [otherId, otherVersion]] = [incarnation.split("/"), than.split("/")];
  return id === otherId && Number(version) < Number(otherVersion);
}
