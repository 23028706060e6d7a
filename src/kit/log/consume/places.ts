import { keys } from "../../state/keys.ts";
import type { StateStore } from "../../state/state-store.ts";
import type { Definition } from "../groups/definition.ts";
import type { CheckpointPlace } from "./checkpoint.ts";

export function checkpointPlace(
  stateStore: StateStore,
  definition: Definition,
  route: number | "source",
): CheckpointPlace {
  const { name, incarnation, sourceStart } = definition.record;
  const start = route === "source" ? sourceStart : definition.start[route];
  return { stateStore, key: keys.checkpoint(name, route), incarnation, start: start ?? 0 };
}
