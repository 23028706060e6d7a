import type { StateStore } from "../../../port/driver.ts";
import { keys } from "../../state/keys.ts";
import type { GroupDefinition } from "../groups/definition.ts";
import type { CheckpointRef } from "./checkpoint.ts";

export function checkpointRef(
  stateStore: StateStore,
  definition: GroupDefinition,
  route: number | "source",
): CheckpointRef {
  const { name, incarnation, sourceStart } = definition.record;
  const start = route === "source" ? sourceStart : definition.start[route];
  return { stateStore, key: keys.checkpoint(name, route), incarnation, start: start ?? 0 };
}
