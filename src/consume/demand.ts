import type { Pool } from "./pool.ts";
import type { Route } from "./route.ts";

/**
 * The window is for reading past slow keys, and is filled only when they leave slots short of work. Events that are
 * read early outlive the young heap, which costs both time and several times their size.
 */
export function demandForOwned(route: Route, pool: Pool, routes: number): number {
  const chunk = route.pace.readSize;
  const hasItsShare = route.jobs >= chunk / 2 && route.busy >= pool.busy / routes / 2;
  return hasItsShare && pool.isStocked() ? 0 : chunk;
}

/** Takes only what will start soon, since another instance may be free for the rest. */
export function demandForShared(route: Route, { lookahead }: Pool, concurrency: number): number {
  const free = concurrency + lookahead - route.busy;
  return free >= lookahead / 2 ? free : 0;
}
