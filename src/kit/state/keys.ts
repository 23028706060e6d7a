import { escapeName } from "../names.ts";

/** Where each record lives in the state store. Part of the stored format. */
export const keys = {
  namespace: "namespace",
  leader: "keeper",
  group: (group: string): string => `group.${escapeName(group)}`,
  roster: (group: string): string => `roster.${escapeName(group)}`,
  report: (roster: string, member: string): string => `${roster}.${escapeName(member)}`,
  checkpoint: (group: string, route: number | "source"): string => `checkpoint.${escapeName(group)}.${route}`,
  floors: (group: string): string => `floors.${escapeName(group)}`,
  letters: (group: string): string => `letters.${escapeName(group)}`,
  starts: (group: string, id: string): string => `starts.${escapeName(group)}.${id}`,
};
