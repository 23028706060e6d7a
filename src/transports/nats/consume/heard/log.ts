import type { Reader, RouteLog } from "../../../../port/driver.ts";
import { hasMultipleFilters, markBacklog } from "../../compat.ts";
import type { Bounds, Streams } from "../../storage/streams.ts";
import type { StreamView } from "../ephemeral.ts";
import { boundsPast, routeLog } from "../route-log.ts";
import { FilterChoice } from "./filter-choice.ts";
import { readFiltered } from "./filtered-reader.ts";
import { HeardReader } from "./heard-reader.ts";
import { byWords, hearing, routeFilters } from "./interest.ts";
import { Sweeps } from "./sweeps.ts";

/** How long quiet readers share one look at the stream. */
const RECENT = 5000;

/** The routes of the event stream, whose readers are sent as little as the server allows. */
export function heardLogs(streams: Streams, viewOf: (filter: string) => StreamView): (route: number) => RouteLog {
  const { names, session } = streams;
  const sweeps = new Sweeps(streams, viewOf);
  let recent: { bounds: Promise<Bounds>; at: number } | undefined;

  return (route) => {
    const view = viewOf(names.routeFilter(route));
    const whole = routeLog(view, (start, last) => markBacklog(streams, route, start, last));
    const recentBounds = (): Promise<Bounds> => {
      if (!recent || performance.now() - recent.at > RECENT) recent = { bounds: view.bounds(), at: performance.now() };
      return recent.bounds;
    };
    return {
      fetch: whole.fetch,
      async open(after, stop, hint) {
        const interest = hint && byWords(hint);
        if (!interest) return whole.open(after, stop);
        const filtered = { view, route, filters: routeFilters(names, route, interest), recentBounds };
        const openOwn = async (from: number, filters: boolean): Promise<Reader> =>
          filters ? readFiltered(filtered, from, await boundsPast(view, from), stop) : whole.open(from, stop);
        const choice = hasMultipleFilters(session) ? new FilterChoice(hearing(interest)) : undefined;
        const bounds = await boundsPast(view, after);
        const swept = await sweeps.join(interest, route, after, bounds);
        const first = swept ? { swept } : { own: await whole.openWithin(after, bounds, stop) };
        return new HeardReader({ after, stop, choice, openOwn, ...first });
      },
    };
  };
}
