"""The spread-spectrum code and its receiver, with no learned parameters.

A watermark is a periodic pattern of +1 and -1 chips on a grid of time slots and frequency bands
(`grid`, `code`). The receiver's input is soft chips: a real-valued estimate of the pattern that
does not depend on the key. For each chunk of them, `search` synchronizes to the pilot (`sync`),
decodes (`beam_search`) and bounds the p-value (`significance`); `localization` turns the detections
into time intervals; and `accumulator` combines the chunks into one `Detection`.
"""
